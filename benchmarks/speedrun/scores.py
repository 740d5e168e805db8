"""Scores pretrained models on BLiMP, and after the default fine-tuning on CoNLL, SST-2, STS-B and MRPC.

    python -m benchmarks.speedrun.scores --data=FOLDER runs/speedrun google/bert_uncased_L-2_H-128_A-2

The folder has blimp/ and the tasks of `benchmarks.finetune`. Finished runs are not repeated.
"""

import argparse
import collections
import gzip
import json
import statistics
from pathlib import Path

import mlm
from benchmarks.finetune import TASKS, Task, spread
from mlm.analysis.compare.variant import directory_name
from mlm.analysis.runs import Run
from mlm.inference.minimal_pairs import MinimalPair
from mlm.runtime import process

SEARCHED = 40  # The first pairs of each paradigm, on which settings were chosen.


def blimp(model: str, file: Path) -> tuple[float, float]:
    """The accuracy on all pairs, and on those that no setting was chosen on."""
    seen, pairs = collections.Counter[str](), []
    with gzip.open(file, "rt", encoding="utf-8") as lines:
        for record in map(json.loads, lines):
            seen[record["UID"]] += 1
            part = "searched" if seen[record["UID"]] <= SEARCHED else "unseen"
            pairs.append(MinimalPair(record["sentence_good"], record["sentence_bad"], part))
    results = mlm.load(model).score_pairs(pairs)
    return 100 * results.accuracy, 100 * results.phenomena["unseen"].accuracy


def fine_tuned(
    model: str, task: Task, seed: int, data: Path, workdir: Path, steps: int | None = None
) -> tuple[float, float]:
    """The dev set's figure at the best checkpoint, and at the last. So many `steps` have only the last."""
    config = mlm.load_config("tag" if task.kind == "tags" else "classify")
    config.init, config.seed = model, seed
    config.train.steps = config.checkpoint.every = steps
    config.data.train, config.data.valid = str(data / task.train), str(data / task.dev)
    mlm.train(config, workdir)
    key = f"valid_{task.best_by}"
    curve = [100 * line[key] for line in Run(workdir).lines if key in line and line["step"]]
    return max(curve), curve[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    parser.add_argument("--workdir", type=Path, default=Path("runs/scores"))
    asked = parser.parse_args()
    process.keep_freed_memory()
    process.cache_compilations()

    print(f"| Model | BLiMP (unseen) | {' | '.join(TASKS)} | Mean | At the last checkpoint |")
    for model in asked.models:
        cells = [model, "{:.1f} ({:.1f})".format(*blimp(model, asked.data / "blimp/blimp.jsonl.gz"))]
        root, best, last = asked.workdir / directory_name(model), [], []
        for seed in range(asked.seeds):
            runs = [fine_tuned(model, t, seed, asked.data, root / f"{n}-{seed}") for n, t in TASKS.items()]
            best.append([run[0] for run in runs])
            last.append(statistics.fmean(run[1] for run in runs))
        cells += [spread(list(column)) for column in zip(*best, strict=True)]
        cells += [spread([statistics.fmean(row) for row in best]), spread(last)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
