"""An update's FLOPs, counted on the traced model so that they hold for any objective, and so the MFU."""

import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from mlm.models.model import ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch, row_keys
from mlm.runtime.devices import peak_flops
from mlm.training.experiment import Experiment
from mlm.training.step import trained_weights


def model_flops(objective: Objective, model_def: ModelDef, rows: Mapping[str, Any]) -> int:
    """Of the matrix products in one update on `rows`, of which only the shapes are read.

    Each product counts once for the forward pass, and twice more if a gradient goes back through it. What is
    computed again to save memory does not count (Chowdhery et al. 2022, appendix B). `model_def` should have
    the default `Compute`, so that the figure is the model's and not a kernel's.
    """
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in model_def.shapes.items()}
    trained = trained_weights(weights, objective)

    def forward(trained: Weights, weights: Weights, frozen: Weights, rows: Batch) -> Any:
        keys, _ = row_keys(0, 0, jnp.arange(len(rows["tokens"])))
        return objective.holding(frozen).terms(
            model_def.bind(weights | trained), objective.corrupt_batch(keys, rows, 0.0), None
        )

    jaxpr = jax.make_jaxpr(forward)(trained, weights, objective.frozen, dict(rows)).jaxpr
    reached, total = set(jaxpr.invars[: len(trained)]), 0
    for equation in jaxpr.eqns:
        learns = any(isinstance(each, core.Var) and each in reached for each in equation.invars)
        if learns and equation.primitive.name != "stop_gradient":
            reached.update(equation.outvars)
        total += product_flops(equation) * (3 if learns else 1)
    return total


def product_flops(equation: core.JaxprEqn) -> int:
    """A multiplication and an addition for each term of each product in `equation`, however deep."""
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        left, result = (cast(Any, side[0].aval) for side in (equation.invars, equation.outvars))
        return 2 * result.size * math.prod(left.shape[axis] for axis in summed)
    if equation.primitive.name == "conv_general_dilated":
        kernel, result = cast(Any, equation.invars[1].aval), cast(Any, equation.outvars[0].aval)
        return 2 * result.size * kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    inner = sum(
        product_flops(each) for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns
    )
    return inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)


class Utilisation:
    """Model FLOPs utilisation: the model's own arithmetic each second, as a share of the devices' peak."""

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
