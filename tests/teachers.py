"""Very small random teachers of every family, and the set-ups in which students learn from them."""

import functools
import json
import random
import string

import jax
import numpy as np

import mlm
from mlm.config import override
from mlm.objectives.terms import row_keys
from mlm.training.experiment import Experiment
from tests import toy_run
from tests.hub.references import LABELS, save_reference

LAYERS = {"distilbert": "n_layers", "t5": "num_layers", "t5_v1_1": "num_layers"}


@functools.cache
def teacher(variant="bert", head="masked_lm", layers=4, **changes):
    """Its directory, and the model in PyTorch."""
    depth = {LAYERS.get(variant, "num_hidden_layers"): layers}
    return (directory := toy_run.scratch()), save_reference(directory, variant, head, **depth, **changes)


def words(rng, count):
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 3))) for _ in range(count)]


@functools.cache
def data(kind="text"):
    rng = random.Random(0)

    def record(number):
        some = words(rng, rng.randint(3, 6))
        text = " ".join(some)
        return {
            "text": {"text": text},
            "classify": {"text": text, "label": LABELS[number % 3]},
            "several": {"text": text, "labels": list(LABELS[: number % 4])},
            "number": {"text": text, "score": rng.random()},
            "tag": {"tokens": some, "tags": rng.choices(LABELS[:2], k=len(some))},
            "answer": {"question": "a", "context": text, "answers": {"text": some[:1], "answer_start": [0]}},
            "generate": {"input": text, "target": some[0]},
            "embed": {"query": text, "positive": " ".join(some[::-1])},
        }[kind]

    (path := toy_run.scratch() / "data.jsonl").write_text(
        "".join(f"{json.dumps(record(n))}\n" for n in range(128))
    )
    return path


def settings(directory, kind="text", changes=None):
    usual = {"teacher": directory, "data.train": data(kind), "data.length": 32, "train.batch": 4}
    usual |= {"compute.precision": "float32", "train.steps": 8, "checkpoint.every": 4}
    return {key: str(value) for key, value in (usual | (changes or {})).items() if value is not None}


def setup(name, directory, kind="text", changes=None):
    override(config := mlm.load_config(name), settings(directory, kind, changes))
    return Experiment.of(config)


def command(name, directory, kind, changes, *arguments):
    flags = (f"--config.{key}={text}" for key, text in settings(directory, kind, changes).items())
    return toy_run.command(*arguments, f"--config={name}", *flags)


def metrics(setup, weights, rows, progress=None, keys=None):
    """The corrupted batch, and the mean of each of its terms."""
    objective = setup.objective

    def measure(weights, rows, progress):
        batch = objective.corrupt_batch(row_keys(0, 0, np.arange(len(rows["tokens"])))[0], rows, progress)
        return batch, objective.terms(setup.model_def.bind(weights), batch, keys)

    batch, terms = jax.device_get(jax.jit(measure)(weights, rows, progress))
    return batch, objective.means(terms)
