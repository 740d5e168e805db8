"""Finding how much of a model can be in int8 while it keeps its answers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlm.console import Progress, log
from mlm.hub.onnx.agreement import Agreement, Inputs, Measure, Sample
from mlm.hub.onnx.directory import OnnxModel
from mlm.hub.onnx.matrices import TRIED, Int8Matrices, TrialMatrices
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.session import Session
from mlm.models.model import Model

MAX_FLOAT_SHARE = 0.5  # Of the weights. With more, little is left of int8's size and speed.

_AIM = 2 / 3  # Of the loss that is allowed, so that other text passes too: 98% for a limit of 97%.
_LEAST_STEP = 0.6  # Each round leaves at most this share of the error.
_PROBE_TEXTS, _PROBE_LENGTH = 6, 24


class Sensitivity(NamedTuple):
    layer: str
    size: int
    error: float  # Of the outputs, with this layer alone in int8.


def search(
    write: Callable[[Int8Matrices], OnnxModel],
    searched: Sequence[Sample],
    held_out: Sequence[Sample],
    sensitivities: Callable[[], list[Sensitivity]],
) -> tuple[Int8Matrices, list[Agreement]]:
    """Writes ever more careful graphs until one agrees with float32, or no more may stay in float.

    Returns the last one, with its agreement on the `held_out` samples, which have no say in a layer's rank;
    or with its worst agreement, if that is too low.
    """
    matrices, sensitivities = Int8Matrices(), functools.cache(sensitivities)
    while True:
        export = write(matrices)
        worst = max(_agreements(export, searched), key=lambda each: each.excess)
        confirmed = _agreements(export, held_out) if worst.excess <= _AIM else []
        if confirmed and all(each.is_enough for each in confirmed):
            return matrices, confirmed
        worst = max([worst, *confirmed], key=lambda each: each.excess)
        log.info(f"Int8{describe(matrices)} keeps {worst.words}; trying for more.")
        in_float: list[str] = []
        if matrices.rotated:
            in_float = _more_in_float(sensitivities(), matrices, min(_LEAST_STEP, _AIM / worst.excess))
            if len(in_float) == len(matrices.in_float):
                return matrices, (confirmed or _agreements(export, held_out)) if worst.is_enough else [worst]
        matrices = Int8Matrices(in_float, rotated=True)


def describe(matrices: Int8Matrices) -> str:
    """Says which precautions an int8 graph takes, as words to follow "int8"."""
    if matrices.in_float:
        return f" with rotations and {len(matrices.in_float)} of {len(matrices.layers)} layers in float32"
    return " with rotations" * matrices.rotated


def measure_sensitivities(model: Model, measure: Measure, inputs: Inputs) -> list[Sensitivity]:
    """Of each layer that the head of `measure` reads."""
    trial, items = TrialMatrices(), measure.items(inputs[:_PROBE_TEXTS], _PROBE_LENGTH)
    session = Session(
        build_graph(model, [measure.head], trial).model.SerializeToString(), measure.head, "a trial"
    )

    def outputs(tried: int) -> list[np.ndarray]:
        session.other_inputs = trial.inputs | {TRIED: np.array(tried, np.int64)}
        return session.batch(items)

    exact, found = outputs(-1), []
    with Progress("Ranking", len(trial.layers), unit="layers") as progress:
        for number, (layer, sizes) in enumerate(trial.layers.items()):
            error = sum(map(measure.error, exact, outputs(number)))
            found.append(Sensitivity(layer, sum(sizes.values()), error))
            progress.update(number + 1)
    return found


def _agreements(export: OnnxModel, samples: Sequence[Sample]) -> list[Agreement]:
    return [sample.agreement(export.session(sample.head)) for sample in samples]


def _more_in_float(layers: list[Sensitivity], matrices: Int8Matrices, share: float) -> list[str]:
    """Adds the layers with the most error for their size, until that `share` of the error is left."""
    in_float = list(matrices.in_float)
    rest = [each for each in layers if each.layer not in in_float]
    room = sum(each.size for each in rest) - (1 - MAX_FLOAT_SHARE) * sum(each.size for each in layers)
    unwanted = (1 - share) * sum(each.error for each in rest)  # Independent errors' squares add up.
    for each in sorted(rest, key=lambda each: -each.error / each.size):
        if unwanted > 0 and each.size <= room:
            in_float.append(each.layer)
            room, unwanted = room - each.size, unwanted - each.error
    return in_float
