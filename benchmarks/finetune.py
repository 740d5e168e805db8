"""Times fine-tuning beside transformers' `Trainer` with the same settings, and scores both.

    python -m benchmarks.finetune --data=FOLDER

The folder has sst2/, mrpc/, stsb/ and conll2003/. Each run is a whole process, from start to exit; ours
begins with no compiled program. The peer is given its examples ready parsed. Both keep their best
checkpoint, whose predictions on the dev set go to the reference scorers. Results are saved as they come, so
the same command goes on where it stopped.
"""

import argparse
import dataclasses
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mlm
from benchmarks.finetune_scores import score
from benchmarks.step import cpu_name
from mlm import files
from mlm.config import Config, override, resolve
from mlm.console import log
from mlm.hub.download import locate
from mlm.hub.load import load_model
from mlm.optim.optimizer import rate_factors
from mlm.tasks.classify.data import read_labelled
from mlm.tasks.labels import Labels
from mlm.tasks.tag.data import read_tagged
from mlm.text.readers.examples import Reading
from mlm.training.budget import count_steps, steps_between_saves
from mlm.workdir.directory import Workdir

OURS, PEER, PEER_BF16 = "mlm", "transformers", "transformers-bf16"


@dataclasses.dataclass(frozen=True)
class Task:
    kind: str
    best_by: str
    train: str  # Patterns within the folder.
    dev: str


TASKS = {
    "sst2": Task("class", "accuracy", "sst2/train.*", "sst2/dev.*"),
    "mrpc": Task("class", "accuracy", "mrpc/train.*", "mrpc/dev.*"),
    "stsb": Task("number", "spearman", "stsb/*train.*", "stsb/*dev.*"),
    "conll": Task("tags", "f1", "conll2003/eng.train*", "conll2003/eng.testa*"),
}


class Trial:
    """One task and seed, which either side can run."""

    def __init__(self, task: Task, seed: int, arguments: argparse.Namespace) -> None:
        self.task, self.model = task, locate(arguments.model)
        sources = {part: str(Path(arguments.data, getattr(task, part))) for part in ("train", "dev")}
        self.config_name = "tag" if task.kind == "tags" else "classify"
        self.typed = {"init": str(self.model), "seed": str(seed)} | arguments.settings
        self.typed |= {"data.train": sources["train"], "data.valid": sources["dev"]}
        self.names, self.examples = _read(task, sources)

    def run(self, side: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            job = self._job(Path(scratch), bf16=side == PEER_BF16)
            seconds, predicted = (self._ours if side == OURS else self._peer)(job, Path(scratch))
        gold = [example["label"] for example in self.examples["dev"]]
        scores = score(self.task.kind, self.names, gold, predicted)
        return {"seconds": seconds, "steps": job["steps"], "scores": scores}

    def _ours(self, job: dict[str, Any], scratch: Path) -> tuple[float, list[Any]]:
        flags = [f"--config.{key}={value}" for key, value in self.typed.items()]
        seconds = _timed(
            ["mlm", f"--config={self.config_name}", f"--workdir={job['workdir']}", *flags], scratch
        )
        done = Workdir(Path(job["workdir"])).metrics_until(sys.maxsize)
        planned = [*range(0, job["steps"], job["save_every"]), job["steps"]]
        if (measured := [line["step"] for line in done if "valid_score" in line]) != planned:
            sys.exit(f"mlm was measured at the steps {measured}, but the peer's are {planned}.")
        texts = [example["texts"] for example in self.examples["dev"]]
        found = mlm.load(job["workdir"]).predict([each[0] if len(each) == 1 else each for each in texts])
        if self.task.kind == "tags":
            return seconds, [[self.names.index(word.label) for word in each.words] for each in found]
        is_number = self.task.kind == "number"
        return seconds, [each.score if is_number else self.names.index(each.label) for each in found]

    def _peer(self, job: dict[str, Any], scratch: Path) -> tuple[float, list[Any]]:
        for part, examples in self.examples.items():
            Path(job[part]).write_text(json.dumps(examples))
        files.write_json(scratch / "job.json", job)
        seconds = _timed(["benchmarks.finetune_peer", str(scratch / "job.json")], scratch)
        return seconds, files.read_json(Path(job["predictions"]))

    def _job(self, scratch: Path, bf16: bool) -> dict[str, Any]:
        """Our settings, worked out by our own code, in the peer's terms."""
        model = load_model(str(self.model), on_host=True)
        override(config := mlm.load_config(self.config_name), self.typed)
        config = resolve(config, model.architecture, model.pretraining_tokens)
        train, optimizer = config.train, config.optimizer
        per_epoch = math.ceil(len(self.examples["train"]) / train.batch) * train.batch
        steps = count_steps(config, per_epoch, lambda _: sys.exit("a budget in minutes cannot be shared."))
        return {
            **dataclasses.asdict(self.task),
            **{name: str(scratch / name) for name in ("workdir", "train", "dev", "predictions")},
            **{
                name: getattr(model.architecture, name) if config.model[name] is None else config.model[name]
                for name in ("dropout", "attention_dropout")
            },
            "model": str(self.model),
            "names": self.names,
            "seed": config.seed,
            "length": config.data.length,
            "batch": train.batch,
            "steps": steps,
            "warmup_steps": round(train.warmup * steps),
            "rates": _rates(config, model.architecture.layers),
            "betas": [optimizer.beta1, optimizer.beta2],
            "epsilon": optimizer.epsilon,
            "weight_decay": optimizer.weight_decay,
            "clip": optimizer.clip,
            "save_every": steps_between_saves(config, steps),
            "keep": config.checkpoint.keep,
            "bf16": bf16,
        }


def _read(task: Task, sources: dict[str, str]) -> tuple[tuple[str, ...], dict[str, list[dict[str, Any]]]]:
    """The labels' names, and each split's texts or words with their labels as numbers."""
    reading, tags = Reading(), task.kind == "tags"
    read = read_tagged if tags else read_labelled
    parts = {part: list(read(source, reading, labelled=True)) for part, source in sources.items()}
    labels = (Labels.of_tags if tags else Labels.found_in)(parts["train"], reading)
    encode = labels.encode_tags if tags else labels.encode

    def plain(example: Any, label: Any) -> dict[str, Any]:
        texts = [[example.text[slice(*word)] for word in example.words]] if tags else example.texts
        return {"texts": texts, "label": label.tolist()}

    return labels.names, {part: list(map(plain, each, encode(each, reading))) for part, each in parts.items()}


def _rates(config: Config, layers: int) -> dict[str, float]:
    parts = {"embeddings": "encoder.embeddings.", "head": "heads."}
    parts |= {str(layer): f"encoder.blocks.{layer}." for layer in range(layers)}
    factors = rate_factors(parts.values(), layers, config)
    return {part: config.train.learning_rate * factors[name] for part, name in parts.items()}


def _timed(module_and_flags: list[str], scratch: Path) -> float:
    caches = {"MLM_CACHE": str(scratch / "cache"), "JAX_COMPILATION_CACHE_DIR": "", "HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", *module_and_flags], env=os.environ | caches, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{module_and_flags[0]} failed:\n{process.stderr}")
    return time.perf_counter() - began


def spread(values: list[float]) -> str:
    """The mean, and the standard deviation if there are several."""
    return f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")


def print_tables(runs: dict[str, Any], tasks: list[str], seeds: list[int], sides: list[str]) -> None:
    print(f"CPU: {cpu_name()}\nMeans and standard deviations over the seeds {seeds}.\n")
    print("| Task | Steps | Trainer | Dev scores | Seconds |\n|---|---|---|---|---|")
    totals = dict.fromkeys(sides, 0.0)
    for task, side in itertools.product(tasks, sides):
        each = [runs[f"{task} {seed} {side}"] for seed in seeds]
        scores = (
            f"{name} {spread([100 * run['scores'][name] for run in each])}" for name in each[0]["scores"]
        )
        seconds = [run["seconds"] for run in each]
        totals[side] += statistics.fmean(seconds)
        print(f"| {task} | {each[0]['steps']:,} | {side} | {', '.join(scores)} | {spread(seconds)} |")
    print("\nSeconds over all tasks: " + ", ".join(f"{side} {total:,.0f}" for side, total in totals.items()))
    for side in sides:
        if side != OURS and OURS in totals:
            print(f"mlm takes {totals[OURS] / totals[side]:.2f} of the time of {side}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="one of BERT's family")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=[OURS, PEER, PEER_BF16], default=[OURS, PEER])
    parser.add_argument("--epochs", type=float, help="by default the config's budget")
    parser.add_argument("--results", type=Path, default=Path("runs/finetune.json"))
    arguments = parser.parse_args()
    arguments.settings = {"train.epochs": str(arguments.epochs)} if arguments.epochs else {}
    log.setLevel("ERROR")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process and the timed one share a GPU.

    asked = {name: getattr(arguments, name) for name in ("data", "model", "epochs")}
    results = files.read_json(arguments.results) if arguments.results.exists() else {"of": asked, "runs": {}}
    if results["of"] != asked:
        sys.exit(f"{arguments.results} holds results for {results['of']}; choose other --results.")
    for seed, task in itertools.product(arguments.seeds, arguments.tasks):
        trial = Trial(TASKS[task], seed, arguments)
        for side in arguments.sides:
            if (key := f"{task} {seed} {side}") not in results["runs"]:
                results["runs"][key] = trial.run(side)
                files.write_json(arguments.results, results)
                print(f"{key}: {results['runs'][key]}", file=sys.stderr)
    print_tables(results["runs"], arguments.tasks, arguments.seeds, arguments.sides)


if __name__ == "__main__":
    main()
