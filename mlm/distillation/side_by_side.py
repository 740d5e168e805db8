"""Measures a teacher and its student, for the table that ends a run."""

import math
import time
from typing import Any

import jax

from mlm.console import log
from mlm.distillation.base import PROJECTION, Distillation
from mlm.models.model import ModelDef, Weights
from mlm.objectives.base import Batch
from mlm.runtime.choices import compiler_options
from mlm.training.experiment import Setup

_TIMED_PASSES = 3


def measure_both(setup: Setup, weights: Weights) -> dict[str, Any]:
    """Sizes, speeds and the teacher's score: all but the student's, which is all that training changes."""
    objective = setup.objective
    assert setup.teacher is not None and isinstance(objective, Distillation)
    log.info("Measuring the teacher.")
    pairs = (objective.teacher, dict(objective.frozen)), (setup.model_def, weights)
    return {
        "fingerprint": setup.teacher.loaded.fingerprint,
        "commit": setup.teacher.loaded.origin.get("commit"),  # Of the hub model that it is or came from.
        "figures": setup.teachers_metrics() if setup.data.valid_rows else {},
        "weights": [_size(model_def) for model_def, _ in pairs],
        "tokens_per_s": [_speed(setup, *pair) for pair in pairs],
    }


def _size(model_def: ModelDef) -> int:
    return sum(math.prod(shape) for name, shape in model_def.shapes.items() if f".{PROJECTION}." not in name)


def _speed(setup: Setup, model_def: ModelDef, weights: Weights) -> float:
    """Of the encoder alone, on the first batch or as much of it as training takes at a time."""

    def encode(weights: Weights, rows: Batch) -> jax.Array:
        return model_def.bind(weights).encoder(rows["tokens"], rows["segments"])

    mesh, seconds = setup.mesh, []
    rows = setup.data.batches[0]
    count = min(len(rows["tokens"]), mesh.round_up(max(1, len(rows["tokens"]) // setup.parts)))
    rows = {name: rows[name][:count] for name in ("tokens", "segments")}
    with mesh.active():
        program, placed = jax.jit(encode, compiler_options=compiler_options(mesh.device)), mesh.split(rows)
        for _ in range(1 + _TIMED_PASSES):
            began = time.perf_counter()
            program(weights, placed).block_until_ready()
            seconds.append(time.perf_counter() - began)
    return int((rows["segments"] > 0).sum()) / min(seconds[1:])
