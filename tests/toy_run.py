"""A toy corpus and a run on it. Every test uses the same shapes, so the step is compiled once."""

import contextlib
import functools
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import mlm
from mlm import cli
from mlm.config import override
from mlm.files import cache_root
from mlm.training.step import TrainStep

ROOT = Path(__file__).resolve().parents[1]
SOUNDS = {"cat": "meows", "dog": "barks", "cow": "moos", "duck": "quacks", "lion": "roars", "bee": "hums"}
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "sand": "yellow", "clay": "red"}
STEPS, SAVE_EVERY = 24, 8  # An epoch has about 14 steps.
# Each run traces and loads its step anew, which takes twice as long with a second layer.
SHAPE = {"model.layers": 1, "model.width": 32, "model.heads": 2}
TINY = dict.fromkeys(SHAPE)  # The changes that leave the shape to the size.


class Result(NamedTuple):
    status: int
    out: str
    err: str


def sentences(count, seed):
    """Each animal has its sound and each place its colour, so context tells what frequency cannot."""
    choose = random.Random(seed).choice
    for _ in range(count):
        (animal, sound), (place, colour) = choose(list(SOUNDS.items())), choose(list(COLOURS.items()))
        yield f"the {animal} {sound} on {colour} {place} ."


def scratch():
    """A new directory that lasts as long as the session."""
    cache_root().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=cache_root()))


@functools.cache
def texts():
    train, valid = (directory := scratch()) / "train.txt", directory / "valid.txt"
    train.write_text("\n".join(sentences(340, seed=0)) + "\n")
    valid.write_text("\n".join(sentences(150, seed=1)) + "\n")
    return train, valid


def settings(changes=None):
    """The toy run's settings as they are typed. A change to None leaves one out."""
    usual = SHAPE | {
        "data.train": texts()[0],
        "data.valid": texts()[1],
        "data.length": 16,
        "tokenizer.kind": "wordpiece",
        "compute.precision": "float32",
        "train.batch": 16,
        "train.steps": STEPS,
        "checkpoint.every": SAVE_EVERY,
    }
    return {key: str(value) for key, value in (usual | (changes or {})).items() if value is not None}


def flags(changes=None):
    return ["--config=mlm_base:tiny", *(f"--config.{key}={text}" for key, text in settings(changes).items())]


def config(changes=None):
    loaded = mlm.load_config("mlm_base:tiny")
    override(loaded, settings(changes))
    return loaded


def command(*arguments):
    """Carries out a command line in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = cli.run([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def train(workdir, changes=None):
    return command(*flags(changes), f"--workdir={workdir}")


def process(*arguments, before="", **options):
    """Starts the command line in a new process, which first runs the Python in `before`."""
    script = f"{before}\nimport mlm.cli\nmlm.cli.main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], cwd=ROOT, **options)


def _finished(changes=None):
    result = train(workdir := scratch(), changes)
    assert result.status == 0, result.err
    return workdir, result


@functools.cache
def unbroken():
    """The work directory and output of the toy run. Tests that change it take a `copy`."""
    return _finished({"checkpoint.keep": STEPS})


@functools.cache
def learnt():
    """As `unbroken`, but at the tiny size, and long enough to learn the corpus."""
    return _finished(TINY | {"train.steps": 200, "checkpoint.every": 200})


def copy(up_to=STEPS):
    """The unbroken run, without its checkpoints after step `up_to`."""
    workdir = Path(shutil.copytree(unbroken()[0], scratch() / "run"))
    for step in saved(workdir):
        if step > up_to:
            shutil.rmtree(workdir / "checkpoints" / str(step))
    return workdir


def saved(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal())


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def weight_bytes(model):
    return {name: np.asarray(array).tobytes() for name, array in mlm.load(model).loaded.weights.items()}


def on_each_step(intervene):
    """Runs `intervene(number, update, state)` in place of each `update(state)`, numbered from 1."""
    real = TrainStep.__call__

    def call(self, state, rows, step, *rest):
        return intervene(step + 1, lambda given: real(self, given, rows, step, *rest), state)

    return mock.patch.object(TrainStep, "__call__", call)


def signalled(number, during):
    def intervene(step, update, state):
        if step == during:
            os.kill(os.getpid(), number)
        return update(state)

    return on_each_step(intervene)
