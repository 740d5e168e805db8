"""The arithmetic that an update needs, counted on the traced model so that it holds for any objective."""

import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from mlm.models.model import ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch, row_keys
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
