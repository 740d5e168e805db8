"""Pretrains MLM, SpanBERT's and ELECTRA's objective at equal FLOPs, and probes each on SST-2 and CoNLL.

    python -m benchmarks.objectives --data=FOLDER --flops=1.2e13

The folder has text/, sst2/ and conll2003/. Finished runs are not repeated.
"""

import argparse
import statistics
from pathlib import Path

import mlm
from benchmarks.finetune import TASKS, spread
from benchmarks.speedrun.scores import fine_tuned
from mlm.analysis.compare.variant import directory_name
from mlm.analysis.runs import Run
from mlm.runtime import process

OBJECTIVES = {
    "masked_lm": ("loss",),
    "spanbert": ("masked_loss", "span_boundary_loss"),
    "electra": ("generator_loss", "detection_auc"),
}
"""With the terms that show whether each has learnt."""
PROBES = ("conll", "sst2")


def own_terms(runs: list[Run], names: tuple[str, ...]) -> str:
    def mean(key: str) -> float:
        return statistics.fmean(run.latest(key) for run in runs)

    return ", ".join(
        f"`{name}` {mean(f'valid_{name}'):.2f} ({mean(f'baseline_{name}'):.2f})" for name in names
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--flops", type=float, required=True)
    parser.add_argument("--config", default="mlm_base:tiny")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--probe_steps", type=int, default=400)
    parser.add_argument("--workdir", type=Path, default=Path("runs/objectives"))
    asked = parser.parse_args()
    process.keep_freed_memory()
    process.cache_compilations()

    config, root = mlm.load_config(asked.config), asked.workdir / "pretrained"
    config.data.train, config.data.valid = str(asked.data / "text/train-*"), str(asked.data / "text/valid*")
    compared = mlm.compare(config, root, objectives=list(OBJECTIVES), flops=asked.flops, seeds=asked.seeds)

    print(f"| Objective | Steps | Loss on single masks | Own figures (baseline) | {' | '.join(PROBES)} |")
    for name, terms in OBJECTIVES.items():
        models = [root / directory_name(name) / f"seed-{seed}" for seed in range(asked.seeds)]
        runs = [Run(model) for model in models]
        cells = [name, f"{runs[0].latest('step'):,}", compared.table()[name]["loss"], own_terms(runs, terms)]
        for probe in PROBES:
            place, task = asked.workdir / probe / name, TASKS[probe]
            scores = [
                fine_tuned(str(model), task, seed, asked.data, place / model.name, asked.probe_steps)[-1]
                for seed, model in enumerate(models)
            ]
            cells.append(spread(scores))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
