"""Few labels: `configs/classify.py` beside a tuned logistic regression on frozen vectors, and SetFit.

    python -m benchmarks.few_labels --data=FOLDER --task=banking77 --shots=8
    python -m benchmarks.few_labels --data=FOLDER --task=sst2 --shots=16

Each draw takes so many examples of every class from the training file. Seconds are those of training
alone, from an empty compilation cache. SetFit needs `pip install setfit`.
"""

import argparse
import csv
import functools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mlm
from benchmarks.finetune import spread
from mlm.console import log
from mlm.runtime import process
from mlm.tasks.classify.data import read_labelled
from mlm.text.readers.examples import Reading

FILES = {"banking77": ("train.csv.gz", "test.csv.gz"), "sst2": ("train.tsv.gz", "dev.tsv.gz")}
PAIRS_AN_EXAMPLE = (
    20  # The SetFit paper's. The package's default, every pair, takes 15 times as long on Banking77.
)

Rows = Sequence[tuple[str, str]]
Predict = Callable[[list[str]], Sequence[str]]


def read(file: Path) -> list[tuple[str, str]]:
    return [(each.texts[0], str(each.label)) for each in read_labelled(str(file), Reading(), labelled=True)]


def draw(rows: Rows, shots: int, seed: int) -> Rows:
    shuffled = random.Random(seed).sample(rows, len(rows))
    labels = sorted({label for _, label in rows})
    return [row for label in labels for row in [each for each in shuffled if each[1] == label][:shots]]


def ours(model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    jax.clear_caches()
    with (scratch / "train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    config = mlm.load_config("classify")
    config.init, config.data.train, config.seed = model, str(scratch / "train.csv"), seed
    trained = mlm.train(config, scratch / "run")

    def predict(texts: list[str]) -> list[str]:
        found = list(trained.predict(texts))
        confidence = statistics.fmean(each.score for each in found)
        print(f"  cross-validated {trained.metrics['cv_accuracy']:.3f}, mean confidence {confidence:.3f}")
        return [each.label for each in found]

    return predict


@functools.cache
def vectors(model: str, texts: tuple[str, ...]) -> np.ndarray:
    return mlm.load(model).embed(texts)


def frozen(model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    texts, labels = zip(*rows, strict=True)
    search = GridSearchCV(LogisticRegression(max_iter=500), {"C": [1, 3, 10, 30, 100, 300]}, cv=4)
    search.fit(vectors(model, texts), labels)
    return lambda texts: search.predict(vectors(model, tuple(texts)))


def setfit(model: str, rows: Rows, seed: int, scratch: Path) -> Predict:
    import datasets
    import setfit

    texts, labels = map(list, zip(*rows, strict=True))
    names, trained = sorted(set(labels)), setfit.SetFitModel.from_pretrained(model)
    settings: dict[str, Any] = {
        "seed": seed,
        "report_to": "none",
        "save_strategy": "no",
        "show_progress_bar": False,
    }
    arguments = setfit.TrainingArguments(str(scratch), num_iterations=PAIRS_AN_EXAMPLE, **settings)
    data = datasets.Dataset.from_dict({"text": texts, "label": list(map(names.index, labels))})
    setfit.Trainer(trained, arguments, data).train()
    return lambda texts: [names[number] for number in trained.predict(texts)]


def main() -> None:
    contenders = {"mlm": ours, "frozen": frozen, "setfit": setfit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--task", choices=FILES, required=True)
    parser.add_argument("--shots", type=int, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=contenders, default=list(contenders))
    asked = parser.parse_args()
    process.keep_freed_memory()
    log.setLevel("ERROR")
    pool, test = (read(asked.data / asked.task / name) for name in FILES[asked.task])
    texts, gold = map(list, zip(*test, strict=True))

    results: dict[str, list[tuple[float, float]]] = {name: [] for name in asked.only}
    for seed in asked.seeds:
        for name in asked.only:
            with tempfile.TemporaryDirectory() as scratch:
                rows, began = draw(pool, asked.shots, seed), time.perf_counter()
                predict = contenders[name](asked.model, rows, seed, Path(scratch))
                seconds = time.perf_counter() - began
                accuracy = 100 * float(np.mean(np.array(predict(texts)) == gold))
            results[name].append((accuracy, seconds))
            print(
                json.dumps({"seed": seed, "by": name, "accuracy": accuracy, "seconds": seconds}), flush=True
            )
    for name, runs in results.items():
        accuracies, times = map(list, zip(*runs, strict=True))
        print(f"| {name} | {spread(accuracies)} | {statistics.fmean(times):.0f} s |")


if __name__ == "__main__":
    main()
