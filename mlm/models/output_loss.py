"""An output layer and its cross-entropy in one, which passes over the logits as seldom as it can."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import Compute

_ONES = 8  # A column of ones makes a product add up its other operand. Eight keep the width aligned.
_LARGEST_WHOLE = 65_536  # Logits over a larger vocabulary are computed twice rather than kept...
_CHUNK = 16_384  # ...for at most this many ids at a time.
# In nats. The top weight is then 22,026, and the least that float16 holds 3e-12 of it.
_FLOAT16_HEADROOM = 10.0


class Scores(NamedTuple):
    losses: Array  # In nats.
    log_sums: Array  # The logarithm of the softmax's denominator.
    right: Array  # Whether the target is the top guess.


def chunk_size(vocabulary: int) -> int:
    """How many of each target's logits are held at a time.

    >>> chunk_size(50_368), chunk_size(250_002)
    (50368, 15744)
    """
    if vocabulary <= _LARGEST_WHOLE:
        return vocabulary
    return 128 * math.ceil(vocabulary / math.ceil(vocabulary / _CHUNK) / 128)  # Whole tiles on any device.


def score_targets(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> Scores:
    """Scores `targets` [N] under the logits `x` [N, D] times `matrix` [V, D], plus `bias` [V]."""
    size = chunk_size(len(matrix))
    if size == len(matrix):
        return _score_whole(compute, x, matrix, bias, targets)

    # Chunks split the vocabulary, not the targets: rows stay on their devices, and the matrix is read once.
    def chunks(by_id: Array, filler: float = 0) -> Array:
        """Every n-th id, so that a matrix that is split over devices has a share of each chunk on each."""
        edges = [(0, -len(by_id) % size)] + [(0, 0)] * (by_id.ndim - 1)
        padded = jnp.pad(by_id, edges, constant_values=filler)
        return padded.reshape(size, -1, *by_id.shape[1:]).swapaxes(0, 1)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # The loop keeps the two passes apart.
    def sum_up(chunk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ids, rows, biases = chunk
        logits = compute.einsum("nd,vd->nv", x, rows, jnp.float32) + biases
        is_target = ids == targets[:, None]
        rivals = jnp.where(is_target, -jnp.inf, logits)
        return jnp.where(is_target, logits, 0).sum(axis=-1), jax.nn.logsumexp(rivals, -1), rivals.max(axis=-1)

    parts = chunks(jnp.arange(len(matrix)), -1), chunks(matrix), chunks(bias, -math.inf)
    wanted, of_rivals, best_rival = jax.lax.map(sum_up, parts)
    wanted = wanted.sum(axis=0)
    # In this form a sure target's gradient is not the difference of two numbers near 1.
    losses = jax.nn.softplus(jax.nn.logsumexp(of_rivals, axis=0) - wanted)
    return Scores(losses, wanted + losses, wanted >= best_rival.max(axis=0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_whole(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> Scores:
    logits, top, wanted = _logits(compute, x, matrix, bias, targets)
    log_sums = jnp.log(jnp.exp(logits - top[:, None]).sum(axis=-1)) + top
    return Scores(log_sums - wanted, log_sums, wanted >= top)


def _logits(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> tuple[Array, ...]:
    logits = compute.einsum("nd,vd->nv", x, matrix, jnp.float32) + bias
    return logits, logits.max(axis=-1), jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]


def _with_ones(x: Array) -> Array:
    return jnp.pad(x, [(0, 0), (0, _ONES)], constant_values=1)


def _forward(compute: Compute, x: Array, matrix: Array, bias: Array, targets: Array) -> tuple[Scores, tuple]:
    """Keeps the unnormalised probabilities, in the narrow type: both gradients are products with them.

    The target's own stays apart in float32, since its gradient is a difference that rounding would swamp.
    """
    logits, top, wanted = _logits(compute, x, matrix, bias, targets)
    level = top - _FLOAT16_HEADROOM if compute.dtype == jnp.float16 else top
    is_rival = jnp.arange(len(matrix)) != targets[:, None]
    rivals = jnp.where(is_rival, jnp.exp(logits - level[:, None]), 0).astype(compute.dtype)
    rivals = jax.lax.optimization_barrier(rivals)  # Or each use computes them again.
    mixed = compute.einsum("nv,vd->nd", rivals, _with_ones(matrix), jnp.float32)
    own = jnp.exp(wanted - level)
    log_sums = jnp.log(mixed[:, -1] + own) + level
    saved = x, matrix[targets], targets, rivals, own, mixed
    return Scores(log_sums - wanted, log_sums, wanted >= top), saved


def _backward(compute: Compute, saved: tuple, gradient: Scores) -> tuple[Array, Array, Array, None]:
    x, target_rows, targets, rivals, own, mixed = saved
    of_rivals = mixed[:, -1]
    on_rivals = ((gradient.losses + gradient.log_sums) / (of_rivals + own))[:, None]
    on_target = ((gradient.log_sums * own - gradient.losses * of_rivals) / (of_rivals + own))[:, None]
    to_x = on_rivals * mixed[:, :-_ONES] + on_target * target_rows
    to_rows = compute.einsum("nv,nd->vd", rivals, on_rivals * _with_ones(x), jnp.float32)
    to_matrix = to_rows[:, :-_ONES].at[targets].add(on_target * x)
    return to_x.astype(x.dtype), to_matrix, to_rows[:, -1].at[targets].add(on_target[:, 0]), None


_score_whole.defvjp(_forward, _backward)
