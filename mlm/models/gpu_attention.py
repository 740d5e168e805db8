"""FlashAttention (Dao 2023) in Pallas for GPUs, which visits only the tiles that a document and window reach.

JAX's own kernel has no window, and visits every tile. A program here has one tile of positions in one head
of one row, and loops over the tiles that it meets. Scores are in bits, since `exp2` is one instruction.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

TILE = 64  # The height of one tensor-core product on Hopper, and ModernBERT's window.
_NARROWEST = 16  # Triton multiplies nothing narrower, and every width must be a power of two.
_HIDDEN = -1e30  # Finite, so that a query with nothing to see in its first tile gives no NaN.

Ref = Any  # A kernel's view of one row and head of an array: [L, K] or [L].


class Layout(NamedTuple):
    """Who sees whom. It is symmetric, so it serves a tile of keys as well as one of queries."""

    segments: Array | Ref  # [B, L]
    first: Array | Ref  # [B, L / TILE]: each tile meets none before this one...
    stop: Array | Ref  # ...nor any from this one on.


@functools.partial(jax.jit, static_argnames=("window", "interpret"))
def attend(query: Array, key: Array, value: Array, segments: Array, *, window: int, interpret: bool) -> Array:
    """All of [B, L, H, K], with `segments` [B, L]. L is a multiple of `TILE`, and `window` 0 is global."""
    width = query.shape[-1]
    edges = [(0, 0)] * 3 + [(0, max(_NARROWEST, pl.next_power_of_2(width)) - width)]
    query, key, value = (jnp.pad(x, edges) for x in (query, key, value))
    return _attend(window, interpret, layout_of(segments, window), query, key, value)[..., :width]


def layout_of(segments: Array, window: int) -> Layout:
    """Two tiles meet if their ranges of document numbers overlap, which is safe in any order."""
    # Padding comes last in a row, so it has to count as the highest number.
    tiles = jnp.where(segments > 0, segments, jnp.iinfo(segments.dtype).max).reshape(len(segments), -1, TILE)
    reaches = tiles.min(axis=-1)[:, :, None] <= tiles.max(axis=-1)[:, None, :]
    meet, index = reaches & reaches.swapaxes(1, 2), jnp.arange(tiles.shape[1])
    if window:
        meet &= abs(index - index[:, None]) <= pl.cdiv(window, TILE)
    return Layout(segments, meet.argmax(axis=-1), len(index) - meet[..., ::-1].argmax(axis=-1))


def _tile(index: Array) -> pl.Slice | slice:
    return pl.ds(index * TILE, TILE)


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _scores(window: int, layout: Layout, own: Array, ours: Array, other: Array, theirs: Array) -> Array:
    """Of the vectors `ours` in tile `own` with `theirs` in tile `other`: [TILE, TILE]."""
    visible = layout.segments[_tile(own)][:, None] == layout.segments[_tile(other)][None, :]
    if window:
        apart = (own - other) * TILE + jnp.arange(TILE)[:, None] - jnp.arange(TILE)[None, :]
        visible &= (apart <= window) & (apart >= -window)
    return jnp.where(visible, _product(ours, theirs.T) * math.log2(math.e), _HIDDEN)


def _mix(window: int, layout: Layout, query: Ref, key: Ref, value: Ref, mixed: Ref, log_sums: Ref) -> None:
    own = pl.program_id(0)
    queries = query[_tile(own), :]

    def add_tile(other: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_top, total, blend = so_far
        scores = _scores(window, layout, own, queries, other, key[_tile(other), :])
        top = jnp.maximum(old_top, scores.max(axis=1))
        weights, fading = jnp.exp2(scores - top[:, None]), jnp.exp2(old_top - top)
        blend = fading[:, None] * blend + _product(weights, value[_tile(other), :])
        return top, fading * total + weights.sum(axis=1), blend

    nothing = jnp.full(TILE, _HIDDEN, jnp.float32), jnp.zeros(TILE), jnp.zeros(queries.shape)
    top, total, blend = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, nothing)
    mixed[_tile(own), :] = (blend / total[:, None]).astype(mixed.dtype)
    log_sums[_tile(own)] = top + jnp.log2(total)


def _to_queries(window: int, layout: Layout, *refs: Ref) -> None:
    query, key, value, gradient, log_sums, centres, to_query = refs
    own = pl.program_id(0)
    queries, gradients = query[_tile(own), :], gradient[_tile(own), :]
    log_sum, centre = log_sums[_tile(own)][:, None], centres[_tile(own)][:, None]

    def add_tile(other: Array, total: Array) -> Array:
        keys = key[_tile(other), :]
        weights = jnp.exp2(_scores(window, layout, own, queries, other, keys) - log_sum)
        return total + _product(weights * (_product(gradients, value[_tile(other), :].T) - centre), keys)

    total = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, jnp.zeros(queries.shape))
    to_query[_tile(own), :] = total.astype(to_query.dtype)


def _to_keys_and_values(window: int, layout: Layout, *refs: Ref) -> None:
    """Here a tile of scores has a row for each key, so that none has to be transposed."""
    query, key, value, gradient, log_sums, centres, to_key, to_value = refs
    own = pl.program_id(0)
    keys, values = key[_tile(own), :], value[_tile(own), :]

    def add_tile(other: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, gradients = query[_tile(other), :], gradient[_tile(other), :]
        log_sum, centre = log_sums[_tile(other)][None, :], centres[_tile(other)][None, :]
        weights = jnp.exp2(_scores(window, layout, own, keys, other, queries) - log_sum)
        to_scores = weights * (_product(values, gradients.T) - centre)
        return totals[0] + _product(to_scores, queries), totals[1] + _product(weights, gradients)

    totals = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, (jnp.zeros(keys.shape),) * 2)
    to_key[_tile(own), :], to_value[_tile(own), :] = (total.astype(to_key.dtype) for total in totals)


def _launch(
    kernel: Callable[..., None], window: int, interpret: bool, inputs: tuple[Any, ...], like: tuple[Any, ...]
) -> Any:
    """Runs `kernel` for each tile, row and head. `inputs` start with the layout and the queries."""
    rows, length, heads, _ = inputs[1].shape

    def view(x: Any) -> pl.BlockSpec:
        if x.ndim == 2:
            return pl.BlockSpec((None, x.shape[1]), lambda _, row, head: (row, 0))
        if x.ndim == 3:
            return pl.BlockSpec((None, None, length), lambda _, row, head: (row, head, 0))
        return pl.BlockSpec((None, length, None, x.shape[3]), lambda _, row, head: (row, 0, head, 0))

    return pl.pallas_call(
        functools.partial(kernel, window),
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like),
        grid=(length // TILE, rows, heads),
        in_specs=jax.tree.map(view, inputs),
        out_specs=jax.tree.map(view, like),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name=f"attention{kernel.__name__}",
    )(*inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(window: int, interpret: bool, layout: Layout, query: Array, key: Array, value: Array) -> Array:
    return _forward(window, interpret, layout, query, key, value)[0]


def _forward(
    window: int, interpret: bool, layout: Layout, query: Array, key: Array, value: Array
) -> tuple[Array, tuple]:
    rows, length, heads, _ = query.shape
    inputs, per_query = (layout, query, key, value), jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    mixed, log_sums = _launch(_mix, window, interpret, inputs, like=(query, per_query))
    return mixed, (inputs, mixed, log_sums)


def _backward(window: int, interpret: bool, saved: tuple, gradient: Array) -> tuple[Array | None, ...]:
    inputs, mixed, log_sums = saved
    # The softmax's gradient is taken about its weighted mean, which this gives without the weights.
    centres_BHL = (mixed.astype(jnp.float32) * gradient).sum(axis=-1).swapaxes(1, 2)
    inputs = *inputs, gradient, log_sums, centres_BHL
    return (
        None,
        *_launch(_to_queries, window, interpret, inputs, like=(mixed,)),
        *_launch(_to_keys_and_values, window, interpret, inputs, like=(mixed, mixed)),
    )


_attend.defvjp(_forward, _backward)
