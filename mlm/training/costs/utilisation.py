"""Model FLOPs utilisation: the model's own arithmetic each second, as a share of the devices' peak."""

from collections.abc import Mapping
from typing import Any

import jax

from mlm.models.model import ModelDef
from mlm.runtime.devices import peak_flops
from mlm.training.costs.flops import model_flops
from mlm.training.experiment import Experiment


class Utilisation:
    def __init__(self, experiment: Experiment) -> None:
        self._objective = experiment.objective
        self._model_def = ModelDef.of(experiment.start.architecture, experiment.heads)
        each = peak_flops(experiment.mesh.device, experiment.compute.dtype)
        self._peak = each and each * len(experiment.mesh.devices)
        self._by_shapes: dict[tuple[Any, ...], int] = {}

    def flops(self, rows: Mapping[str, Any]) -> int:
        """Of one update on the batch of all hosts."""
        shapes = tuple(array.shape for array in rows.values())
        if shapes not in self._by_shapes:
            like = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in rows.items()}
            self._by_shapes[shapes] = model_flops(self._objective, self._model_def, like)
        return self._by_shapes[shapes]

    def metrics(self, flops_per_s: float) -> dict[str, float]:
        """The FLOP/s, and their share of the devices' peak if that is known."""
        share = {"utilisation": flops_per_s / self._peak} if self._peak else {}
        return {"flops_per_s": flops_per_s} | share


def describe_utilisation(line: Mapping[str, float]) -> str:
    """Words the utilisation in a line of metrics, or else its FLOP/s.

    >>> describe_utilisation({"flops_per_s": 4e14, "utilisation": 0.404})
    '40.4% utilisation'
    >>> describe_utilisation({"flops_per_s": 8.25e10})
    '82.5 GFLOP/s'
    """
    if "utilisation" in line:
        return f"{line['utilisation']:.1%} utilisation"
    return f"{line['flops_per_s'] / 1e9:,.1f} GFLOP/s" if "flops_per_s" in line else ""
