"""Muon (Jordan et al. 2024): each matrix moves along its momentum with the singular values levelled.

Optax's own multiplies in float32 and compiles a loop for each matrix, which costs more than Muon gains.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mlm.config import Config
from mlm.models.compute import Compute
from mlm.models.layout import map_sharded
from mlm.models.model import Weights

RATE_FACTOR = 16
"""Muon's own rate over AdamW's. At a width of 256, both then move a weight about equally far."""
_QUINTIC = 3.4445, -4.7750, 2.0315  # It lifts small singular values quickly, to between 0.7 and 1.2.


class MuonState(NamedTuple):
    momentum: Weights
    others: Any


def with_muon(
    others: optax.GradientTransformation, rate: Any, settings: Config, compute: Compute
) -> optax.GradientTransformation:
    """Updates the matrices by Muon, and leaves tables, biases and norm scales to the optimiser `others`."""

    def init(weights: Any) -> MuonState:
        matrices, rest = _split(weights)
        return MuonState(optax.tree.zeros_like(matrices), others.init(rest))

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, MuonState]:
        of_matrices, of_rest = _split(gradients)
        updates: Any
        updates, of_others = others.update(of_rest, state.others, _split(weights)[1])
        moments = optax.tree.add_scale(of_matrices, settings.momentum, state.momentum)
        ahead = optax.tree.add_scale(of_matrices, settings.momentum, moments)  # Nesterov's.
        for name, direction in orthogonalised(ahead, settings.iterations, compute).items():
            inputs, outputs = direction.shape
            # Each output then changes by as much at any width, so that a rate carries over between sizes.
            step = math.sqrt(max(1, outputs / inputs)) * direction
            updates[name] = -RATE_FACTOR * rate * (step + settings.weight_decay * weights[name])
        return updates, MuonState(moments, of_others)

    return optax.GradientTransformation(init, update)


def orthogonalised(matrices: Weights, iterations: int, compute: Compute) -> Weights:
    """Brings singular values near 1 by Newton-Schulz iteration. Matrices of one shape go together."""
    by_shape: dict[tuple[int, ...], Weights] = collections.defaultdict(dict)
    for name, matrix in matrices.items():
        wide = matrix.T if len(matrix) > matrix.shape[1] else matrix  # Its Gram matrix is the smaller.
        by_shape[wide.shape][name] = wide / (jnp.linalg.norm(wide) + 1e-12)

    def iterate(_: Array, x: Array) -> Array:
        linear, cubic, quintic = _QUINTIC
        gram = compute.einsum("nik,njk->nij", x, x, jnp.float32)
        factor = cubic * gram + quintic * compute.einsum("nik,njk->nij", gram, gram, jnp.float32)
        return linear * x + compute.einsum("nij,njk->nik", factor, x, jnp.float32)

    results = {}
    for group in by_shape.values():
        stack = map_sharded(
            lambda x: jax.lax.fori_loop(0, iterations, iterate, x), jnp.stack(list(group.values()))
        )
        for name, result in zip(group, stack, strict=True):
            results[name] = result if result.shape == matrices[name].shape else result.T
    return results


def muon_flops(shapes: Mapping[str, tuple[int, ...]], iterations: int) -> int:
    """Counts the FLOPs of the matrix products in one update.

    >>> muon_flops({"a.kernel": (3, 2), "a.bias": (2,)}, iterations=5)
    320
    """
    sides = (sorted(shape) for name, shape in shapes.items() if _is_matrix(name, shape))
    return iterations * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(".kernel") and len(shape) == 2  # A user's block may have convolutions.


def _split(arrays: Weights) -> tuple[Weights, Weights]:
    matrices = {name: x for name, x in arrays.items() if _is_matrix(name, x.shape)}
    return matrices, {name: x for name, x in arrays.items() if name not in matrices}
