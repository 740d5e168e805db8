"""An output layer and its cross-entropy in one, which passes over the logits as seldom as it can."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import Compute

_ONES = 8  # A column of ones makes a product add up its other operand. Eight keep the width aligned.


class Scores(NamedTuple):
    losses: Array  # In nats.
    log_sums: Array  # The logarithm of the softmax's denominator.
    right: Array  # Whether the target is the top guess.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def score_targets(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> Scores:
    """Scores `targets` [N] under the logits `x` [N, D] times `matrix` [V, D], plus `bias` [V]."""
    logits, top, wanted = _logits(compute, x, matrix, bias, targets)
    log_sums = jnp.log(jnp.exp(logits - top[:, None]).sum(axis=-1)) + top
    return Scores(log_sums - wanted, log_sums, wanted >= top)


def _logits(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> tuple[Array, ...]:
    logits = compute.einsum("nd,vd->nv", x, matrix, jnp.float32) + bias
    return logits, logits.max(axis=-1), jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]


def _with_ones(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (0, _ONES)], constant_values=1)


def _forward(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> tuple[Scores, tuple]:
    """Keeps the unnormalised chances, in the narrow type: both gradients are products with them.

    The target's own stays apart in float32, since its gradient is a difference that rounding would swamp.
    """
    logits, top, wanted = _logits(compute, x, matrix, bias, targets)
    is_rival = jnp.arange(len(matrix)) != targets[:, None]
    rivals = jnp.where(is_rival, jnp.exp(logits - top[:, None]), 0).astype(compute.dtype)
    rivals = jax.lax.optimization_barrier(rivals)  # Or each use computes them again.
    mixed = compute.einsum("nv,vd->nd", rivals, _with_ones(matrix), jnp.float32)
    own = jnp.exp(wanted - top)
    log_sums = jnp.log(mixed[:, -1] + own) + top
    return Scores(log_sums - wanted, log_sums, wanted >= top), (
        x,
        matrix[targets],
        targets,
        rivals,
        own,
        mixed,
    )


def _backward(compute: Compute, saved: tuple, gradient: Scores) -> tuple[Array, Array, Array, None]:
    x, target_rows, targets, rivals, own, mixed = saved
    of_rivals = mixed[:, -1]
    on_rivals = ((gradient.losses + gradient.log_sums) / (of_rivals + own))[:, None]
    on_target = ((gradient.log_sums * own - gradient.losses * of_rivals) / (of_rivals + own))[:, None]
    to_x = on_rivals * mixed[:, :-_ONES] + on_target * target_rows
    to_rows = compute.einsum("nv,nd->vd", rivals, on_rivals * _with_ones(x), jnp.float32)
    to_matrix = to_rows[:, :-_ONES].at[targets].add(on_target * x)
    return to_x.astype(x.dtype), to_matrix, to_rows[:, -1].at[targets].add(on_target[:, 0]), None


score_targets.defvjp(_forward, _backward)
