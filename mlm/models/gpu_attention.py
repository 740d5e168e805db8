"""FlashAttention (Dao 2023) in Pallas for GPUs, which visits only the tiles that a document and window reach.

JAX's own kernel has no window, and visits every tile. A program here has one tile of positions in one head
of one row, and loops over the tiles that it meets. Scores are in bits, since `exp2` is one instruction.
Dropout's mask is never stored: each of the three kernels hashes it anew, a tile at a time.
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

from mlm.models.dropout import AttentionDropout, drop_pairs

TILE = 64  # The height of one tensor-core product on Hopper, and ModernBERT's window.
_NARROWEST = 16  # Triton multiplies nothing narrower, and every width must be a power of two.
_HIDDEN = -1e30  # Finite, so that a query with nothing to see in its first tile gives no NaN.

Ref = Any  # A kernel's view of one row and head of an array: such as [L, K] or [L].


class Layout(NamedTuple):
    """Who sees whom. It is symmetric, so it serves a tile of keys as well as one of queries."""

    segments: Array | Ref  # [B, L]
    first: Array | Ref  # [B, L / TILE]: each tile meets none before this one...
    stop: Array | Ref  # ...nor any from this one on.


class _Inputs(NamedTuple):
    layout: Layout
    query: Array | Ref  # [B, L, H, K], like the next two.
    key: Array | Ref
    value: Array | Ref
    bias: Array | Ref | None  # [B or 1, H, L, L]
    seeds: Array | Ref | None  # [B, H, 1], for dropout.


class _Options(NamedTuple):
    window: int
    dropout: float
    interpret: bool


@functools.partial(jax.jit, static_argnames=("window", "interpret"))
def attend(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    bias: Array | None = None,
    drop: AttentionDropout | None = None,
    *,
    window: int,
    interpret: bool,
) -> Array:
    """As `fused_attention`, for an L that is a multiple of `TILE`. `window` 0 is global."""
    width = query.shape[-1]
    edges = [(0, 0)] * 3 + [(0, max(_NARROWEST, pl.next_power_of_2(width)) - width)]
    query, key, value = (jnp.pad(x, edges) for x in (query, key, value))
    seeds, rate = (None, 0.0) if drop is None else (drop.seeds[..., None], drop.rate)
    inputs = _Inputs(layout_of(segments, window), query, key, value, bias, seeds)
    return _attend(_Options(window, rate, interpret), inputs)[..., :width]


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


class _Meeting(NamedTuple):
    """A tile of queries with one of keys. Arrays are [TILE, TILE], with a row for each key if `turned`."""

    options: _Options
    inputs: _Inputs
    query_tile: Array
    key_tile: Array
    turned: bool = False

    def scores(self, queries: Array, keys: Array) -> Array:
        segments, window = self.inputs.layout.segments, self.options.window
        of_queries, of_keys = self._crossed(segments[_tile(self.query_tile)], segments[_tile(self.key_tile)])
        visible = of_queries == of_keys
        if window:
            apart = jnp.subtract(*self._positions())
            visible &= (apart <= window) & (apart >= -window)
        scores = _product(keys, queries.T) if self.turned else _product(queries, keys.T)
        if self.inputs.bias is not None:
            bias = self.inputs.bias[_tile(self.query_tile), _tile(self.key_tile)]
            scores += bias.T if self.turned else bias
        return jnp.where(visible, scores * math.log2(math.e), _HIDDEN)

    def drop(self, x: Array) -> Array:
        seeds = self.inputs.seeds
        return x if seeds is None else drop_pairs(x, self.options.dropout, seeds[0], *self._positions())

    def _positions(self) -> tuple[Array, Array]:
        return self._crossed(*(tile * TILE + jnp.arange(TILE) for tile in (self.query_tile, self.key_tile)))

    def _crossed(self, of_queries: Array, of_keys: Array) -> tuple[Array, Array]:
        if self.turned:
            return of_queries[None, :], of_keys[:, None]
        return of_queries[:, None], of_keys[None, :]


def _mix(options: _Options, inputs: _Inputs, mixed: Ref, log_sums: Ref) -> None:
    own, layout = pl.program_id(0), inputs.layout
    queries = inputs.query[_tile(own), :]

    def add_tile(other: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_top, total, blend), meeting = so_far, _Meeting(options, inputs, own, other)
        scores = meeting.scores(queries, inputs.key[_tile(other), :])
        top = jnp.maximum(old_top, scores.max(axis=1))
        weights, fading = jnp.exp2(scores - top[:, None]), jnp.exp2(old_top - top)
        blend = fading[:, None] * blend + _product(meeting.drop(weights), inputs.value[_tile(other), :])
        return top, fading * total + weights.sum(axis=1), blend

    nothing = jnp.full(TILE, _HIDDEN, jnp.float32), jnp.zeros(TILE), jnp.zeros(queries.shape)
    top, total, blend = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, nothing)
    mixed[_tile(own), :] = (blend / total[:, None]).astype(mixed.dtype)
    log_sums[_tile(own)] = top + jnp.log2(total)


def _to_queries_and_bias(options: _Options, inputs: _Inputs, *refs: Ref) -> None:
    gradient, log_sums, centres, to_query, to_bias = refs
    own, layout = pl.program_id(0), inputs.layout
    queries, gradients = inputs.query[_tile(own), :], gradient[_tile(own), :]
    log_sum, centre = log_sums[_tile(own)][:, None], centres[_tile(own)][:, None]

    def add_tile(other: Array, total: Array) -> Array:
        keys, meeting = inputs.key[_tile(other), :], _Meeting(options, inputs, own, other)
        weights = jnp.exp2(meeting.scores(queries, keys) - log_sum)
        to_scores = weights * (meeting.drop(_product(gradients, inputs.value[_tile(other), :].T)) - centre)
        if to_bias is not None:
            to_bias[_tile(own), _tile(other)] = to_scores.astype(to_bias.dtype)
        return total + _product(to_scores, keys)

    def clear_tile(other: Array, _: None) -> None:
        to_bias[_tile(own), _tile(other)] = jnp.zeros((TILE, TILE), to_bias.dtype)

    total = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, jnp.zeros(queries.shape))
    to_query[_tile(own), :] = total.astype(to_query.dtype)
    if to_bias is not None:  # A result's memory comes unset, also in the tiles that were skipped.
        jax.lax.fori_loop(0, layout.first[own], clear_tile, None)
        jax.lax.fori_loop(layout.stop[own], layout.stop.shape[0], clear_tile, None)


def _to_keys_and_values(options: _Options, inputs: _Inputs, *refs: Ref) -> None:
    """Here a tile of scores has a row for each key, so that none has to be transposed."""
    gradient, log_sums, centres, to_key, to_value = refs
    own, layout = pl.program_id(0), inputs.layout
    keys, values = inputs.key[_tile(own), :], inputs.value[_tile(own), :]

    def add_tile(other: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, gradients = inputs.query[_tile(other), :], gradient[_tile(other), :]
        log_sum, centre = log_sums[_tile(other)][None, :], centres[_tile(other)][None, :]
        meeting = _Meeting(options, inputs, other, own, turned=True)
        weights = jnp.exp2(meeting.scores(queries, keys) - log_sum)
        kept = meeting.drop(weights)
        to_scores = kept * _product(values, gradients.T) - weights * centre
        return totals[0] + _product(to_scores, queries), totals[1] + _product(kept, gradients)

    totals = jax.lax.fori_loop(layout.first[own], layout.stop[own], add_tile, (jnp.zeros(keys.shape),) * 2)
    to_key[_tile(own), :], to_value[_tile(own), :] = (total.astype(to_key.dtype) for total in totals)


def _view(x: Any) -> pl.BlockSpec:
    """Of an array that is [B, _], [B, H, _] or [B, L, H, K]."""
    if x.ndim == 2:
        return pl.BlockSpec((None, x.shape[1]), lambda _, row, head: (row, 0))
    if x.ndim == 3:
        return pl.BlockSpec((None, None, x.shape[2]), lambda _, row, head: (row, head, 0))
    return pl.BlockSpec((None, x.shape[1], None, x.shape[3]), lambda _, row, head: (row, 0, head, 0))


def _view_of_pairs(x: Any) -> pl.BlockSpec:
    """Of an array that is [B or 1, H, L, L]."""
    is_shared = x.shape[0] == 1
    return pl.BlockSpec(
        (None, None, *x.shape[2:]), lambda _, row, head: (0 if is_shared else row, head, 0, 0)
    )


def _launch(
    kernel: Callable[..., None], options: _Options, inputs: _Inputs, *more: Array, like: tuple, views: tuple
) -> Any:
    """Runs `kernel` for each tile, row and head. Its results are `like` these, and seen through `views`."""
    rows, length, heads, _ = inputs.query.shape
    in_specs = jax.tree.map(_view, inputs)._replace(bias=jax.tree.map(_view_of_pairs, inputs.bias))
    return pl.pallas_call(
        functools.partial(kernel, options),
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like),
        grid=(length // TILE, rows, heads),
        in_specs=(in_specs, *map(_view, more)),
        out_specs=tuple(map(jax.tree.map, views, like)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=options.interpret,
        name=f"attention{kernel.__name__}",
    )(inputs, *more)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, inputs: _Inputs) -> Array:
    return _forward(options, inputs)[0]


def _forward(options: _Options, inputs: _Inputs) -> tuple[Array, tuple]:
    rows, length, heads, _ = inputs.query.shape
    per_query = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    mixed, log_sums = _launch(_mix, options, inputs, like=(inputs.query, per_query), views=(_view, _view))
    return mixed, (inputs, mixed, log_sums)


def _backward(options: _Options, saved: tuple, gradient: Array) -> tuple[_Inputs]:
    inputs, mixed, log_sums = saved
    # The softmax's gradient is taken about its weighted mean, which this gives without the weights.
    centres_BHL = (mixed.astype(jnp.float32) * gradient).sum(axis=-1).swapaxes(1, 2)
    arguments = options, inputs, gradient, log_sums, centres_BHL
    per_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(mixed), *x.shape[1:]), x.dtype), inputs.bias)
    to_query, to_bias = _launch(
        _to_queries_and_bias, *arguments, like=(mixed, per_row), views=(_view, _view_of_pairs)
    )
    if to_bias is not None and len(inputs.bias) == 1:
        to_bias = to_bias.sum(axis=0, keepdims=True)
    to_key, to_value = _launch(_to_keys_and_values, *arguments, like=(mixed, mixed), views=(_view, _view))
    return (_Inputs(Layout(None, None, None), to_query, to_key, to_value, to_bias, None),)


_attend.defvjp(_forward, _backward)
