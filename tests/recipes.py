"""Every shipped recipe at a very small size, on a toy corpus of two sources with sentences and documents."""

import functools
import random

import jax
import numpy as np

import mlm
from mlm.config import TASK_LENGTHS, override
from mlm.config.loading import SHIPPED
from mlm.objectives.terms import row_keys
from mlm.training.experiment import Experiment
from tests import toy_run

NAMES = sorted({path.stem for path in SHIPPED.glob("*.py")} - {*TASK_LENGTHS, "distilbert", "tinybert"})
# The others differ from one of these in their encoder or tokenizer alone.
OBJECTIVES = [name for name in NAMES if name not in ("mlm_base", "roberta")]
STEPS, SAVE_EVERY = 12, 8  # An epoch has about six steps.


def document(rng):
    def word():
        return "".join(rng.choices(["ka", "mo", "ri", "tu", "zen", "pa", "lo"], k=rng.randint(1, 4)))

    sentences = (" ".join(word() for _ in range(rng.randint(2, 4))) for _ in range(rng.randint(2, 6)))
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)


@functools.cache
def corpus():
    directory, rng = toy_run.scratch(), random.Random(0)
    for name, count in {"large": 40, "small": 10}.items():
        (directory / f"{name}.txt").write_text("".join(f"{document(rng)}\n" for _ in range(count)))
    return directory


@functools.cache
def held_out():
    """A false second sentence comes from another held-out document, and the corpus can spare only one."""
    rng = random.Random(1)
    (file := toy_run.scratch() / "valid.txt").write_text("".join(f"{document(rng)}\n" for _ in range(6)))
    return file


def settings(name, changes=None):
    sizes = {"wordpiece": 60, "bpe": 285, "sentencepiece": 290}
    usual = {
        "data.train": corpus(),
        "data.length": 48,
        "tokenizer.size": sizes[mlm.load_config(name).tokenizer.kind],
        "model.layers": 2 if name in ("deberta", "modernbert") else 1,
        "model.width": 16,
        "model.heads": 2,
        "model.ffn_width": 24,
        "model.init_std": 0.2,
        "compute.precision": "float32",
        "train.batch": 8,
        "train.micro_batch": 4,
        "train.steps": STEPS,
        "checkpoint.every": SAVE_EVERY,
    }
    usual |= {"model.window": 5, "train.long_factor": 2} if name == "modernbert" else {}
    usual |= {"data.valid": held_out()} if name == "bert" else {}
    return {key: str(value) for key, value in (usual | (changes or {})).items() if value is not None}


def flags(name, changes=None):
    return [f"--config={name}:tiny", *(f"--config.{k}={text}" for k, text in settings(name, changes).items())]


def new_setup(name, changes=None, mesh=None):
    config = mlm.load_config(f"{name}:tiny")
    override(config, settings(name, changes))
    return Experiment.of(config, mesh=mesh)


setup = functools.cache(new_setup)


@functools.cache
def trained(name):
    """The work directory of a finished run, and what the command said."""
    result = toy_run.command(*flags(name), f"--workdir={(workdir := toy_run.scratch())}")
    assert result.status == 0, result.err
    return workdir, result


@functools.cache
def _corruption(objective):
    def corrupt(seed, step, rows, progress):
        return objective.corrupt_batch(
            row_keys(seed, step, np.arange(len(rows["tokens"])))[0], rows, progress
        )

    return jax.jit(corrupt)


def corrupt(objective, rows, *, seed=0, step=0, progress=0.0):
    return jax.device_get(_corruption(objective)(seed, step, rows, progress))
