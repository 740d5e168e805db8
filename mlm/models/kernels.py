"""Attention within documents: plain, in blocks for long rows and local layers, and fused for accelerators.

Queries come already scaled. Padding is a document of its own, so no row of scores is ever empty.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import DATA_AXIS, SHARD_AXIS, TENSOR_AXIS, Compute
from mlm.models.layers import select

LONGEST_WHOLE = 1_024  # Beyond this many keys, scores are computed twice rather than kept...
QUERY_BLOCK = 256  # ...for this many queries at a time.

Drop = Callable[..., Array]  # A `Dropout`, with its rate given.


def plain_attention(
    query: Array,
    key: Array,
    value: Array,
    visible: Array,
    compute: Compute,
    bias: Array | None = None,
    drop: Drop | None = None,
) -> Array:
    """`query` is [..., T, H, K], `key` and `value` [..., L, H, K], `visible` [..., T, L]."""
    scores = compute.einsum("...thk,...lhk->...htl", query, key, jnp.float32)
    if bias is not None:
        scores += bias
    weights = jax.nn.softmax(jnp.where(visible[..., None, :, :], scores, jnp.finfo(jnp.float32).min))
    return compute.einsum("...htl,...lhk->...thk", drop(weights) if drop else weights, value)


def document_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    compute: Compute,
    *,
    at: Array | None = None,
    window: int = 0,
    drop: Drop | None = None,
) -> Array:
    """Plain attention whose memory grows linearly with length. Queries stand `at` [B, T], or everywhere."""
    length, count = segments.shape[1], query.shape[1]
    places = jnp.arange(length)[None] if at is None else at
    documents = select(segments, at)

    def attend(query: Array, documents: Array, places: Array, drop: Drop | None) -> Array:
        visible = same_document(documents, segments)
        if window:
            visible &= abs(places[..., None] - jnp.arange(length)) <= window
        return plain_attention(query, key, value, visible, compute, drop=drop)

    if length <= LONGEST_WHOLE or count <= QUERY_BLOCK:
        return attend(query, documents, places, drop)

    def blocks(x: Array) -> Array:
        return _padded(x, QUERY_BLOCK).reshape(len(x), -1, QUERY_BLOCK, *x.shape[2:]).swapaxes(0, 1)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # The loop keeps the two passes apart.
    def attend_block(block: tuple[Array, ...]) -> Array:
        number, query, documents, places = block
        return attend(query, documents, places, drop and functools.partial(drop, part=number))

    numbers = jnp.arange(-(-count // QUERY_BLOCK))
    mixed = jax.lax.map(attend_block, (numbers, blocks(query), blocks(documents), blocks(places)))
    return mixed.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])[:, :count]


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    window: int,
    compute: Compute,
    drop: Drop | None = None,
) -> Array:
    """Each query sees `window` keys on either side, at a cost that grows linearly with length."""
    batch, length = segments.shape
    if length <= 3 * window:
        return document_attention(query, key, value, segments, compute, window=window, drop=drop)

    def blocks(x: Array, margin: int = 0) -> Array:
        edges = [(0, 0), (margin, margin + -length % window)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, edges).reshape(batch, -1, window, *x.shape[2:])

    def with_neighbours(x: Array) -> Array:
        padded = blocks(x, window)
        return jnp.concatenate([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], axis=2)

    near = abs(jnp.arange(-window, 2 * window) - jnp.arange(window)[:, None]) <= window
    documents = segments + 1  # The margins are zeros, and not even padding may see them.
    visible = same_document(blocks(documents), with_neighbours(documents)) & near
    mixed = plain_attention(
        blocks(query), with_neighbours(key), with_neighbours(value), visible, compute, drop=drop
    )
    return mixed.reshape(batch, -1, *query.shape[2:])[:, :length]


def same_document(query_segments: Array, key_segments: Array) -> Array:
    return query_segments[..., :, None] == key_segments[..., None, :]


def _padded(x: Array, multiple: int, value: int = 0) -> Array:
    """Lengthens [B, L, ...] to a multiple."""
    edges = [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, edges, constant_values=value)


def _pallas(query: Array, key: Array, value: Array, segments: Array, window: int, interpret: bool) -> Array:
    from mlm.models import gpu_attention  # Pallas is slow to import.

    return gpu_attention.attend(query, key, value, segments, window=window, interpret=interpret)


@functools.partial(jax.jit, static_argnames=("window", "interpret"))  # So that layers share one trace.
def _splash(query: Array, key: Array, value: Array, segments: Array, window: int, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    # Large blocks keep a TPU busy, but little of one lies within a window.
    block = math.gcd(length, 256 if window else 512)
    sizes: dict[str, Any] = dict.fromkeys(["block_q", "block_kv", "block_q_dkv", "block_kv_dkv"], block)
    if length <= 4 * block:
        blocks = splash.BlockSizes(**sizes, use_fused_bwd_kernel=True)
    else:  # A single backward kernel holds a copy of the queries' gradient for each block of keys.
        blocks = splash.BlockSizes(**sizes, block_q_dq=block, block_kv_dq=block)
    square = length, length
    mask = splash.LocalMask(square, (window, window), offset=0) if window else splash.FullMask(square)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
    )
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments, segments)).swapaxes(1, 2)


class Kernel(NamedTuple):
    attend: Callable[..., Array]
    multiple: int  # It takes lengths that are multiples of this.


FUSED = {"pallas": Kernel(_pallas, 64), "splash": Kernel(_splash, 128)}


def fused_attention(
    query: Array, key: Array, value: Array, segments: Array, compute: Compute, window: int = 0
) -> Array:
    """Attention that never stores its scores, at any length. All of [B, L, H, K], with `segments` [B, L]."""
    kernel, (rows, length, heads, _) = FUSED[compute.attention], query.shape
    attend: Callable[..., Array] = functools.partial(
        kernel.attend, window=window, interpret=compute.interpret
    )
    if not jax.sharding.get_abstract_mesh().empty:
        # XLA cannot split a custom kernel, so each device is handed its own rows and heads.
        by_row = _axes_dividing(rows, DATA_AXIS, SHARD_AXIS)
        spec = jax.P(by_row, None, _axes_dividing(heads, TENSOR_AXIS))
        attend = jax.shard_map(attend, in_specs=(*[spec] * 3, jax.P(by_row)), out_specs=spec, check_vma=False)
    vectors = (_padded(x, kernel.multiple) for x in (query, key, value))
    # What is added is a document of its own, apart even from the row's padding.
    return attend(*vectors, _padded(segments, kernel.multiple, -1))[:, :length]


def _axes_dividing(count: int, *names: str) -> tuple[str, ...] | None:
    """Those of the named axes that the mesh has, if `count` divides among their devices."""
    sizes = {name: size for name, size in jax.sharding.get_abstract_mesh().shape.items() if name in names}
    return None if count % math.prod(sizes.values()) else tuple(sizes) or None
