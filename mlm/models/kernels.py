"""Attention confined to documents: plain, in blocks for local layers, and fused for GPUs and TPUs.

Queries come already scaled. Padding is a document of its own, so no row of scores is ever empty.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import DATA_AXIS, Compute

FUSED_BLOCK = 128  # Both fused kernels take lengths that are multiples of this.


def plain_attention(
    query: Array,
    key: Array,
    value: Array,
    visible: Array,
    compute: Compute,
    bias: Array | None = None,
    drop: Callable[[Array], Array] | None = None,
) -> Array:
    """`query` is [..., T, H, K], `key` and `value` [..., L, H, K], `visible` [..., T, L]."""
    scores = compute.einsum("...thk,...lhk->...htl", query, key, jnp.float32)
    if bias is not None:
        scores += bias
    weights = jax.nn.softmax(jnp.where(visible[..., None, :, :], scores, jnp.finfo(jnp.float32).min))
    return compute.einsum("...htl,...lhk->...thk", drop(weights) if drop else weights, value)


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    window: int,
    compute: Compute,
    drop: Callable[[Array], Array] | None = None,
) -> Array:
    """Each query sees `window` keys on either side, at a cost that grows linearly with length."""
    batch, length = segments.shape
    if length <= 3 * window:
        near = abs(jnp.arange(length) - jnp.arange(length)[:, None]) <= window
        return plain_attention(
            query, key, value, same_document(segments, segments) & near, compute, drop=drop
        )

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


def _pallas(query: Array, key: Array, value: Array, segments: Array, *, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.gpu import attention

    return attention.mha(query, key, value, segments, interpret=interpret)


def _splash(query: Array, key: Array, value: Array, segments: Array, *, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    block = math.gcd(length, 4 * FUSED_BLOCK)
    sizes = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    mask = splash.MultiHeadMask([splash.FullMask((length, length))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=interpret)
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments, segments)).swapaxes(1, 2)


FUSED = {"pallas": _pallas, "splash": _splash}


def fused_attention(query: Array, key: Array, value: Array, segments: Array, compute: Compute) -> Array:
    """Global attention that never stores its scores. All of [B, L, H, K], with `segments` [B, L]."""
    kernel: Callable[..., Array] = functools.partial(FUSED[compute.attention], interpret=compute.interpret)
    if not jax.sharding.get_abstract_mesh().empty:
        # XLA cannot split a custom kernel, so each device is handed its own rows.
        kernel = jax.shard_map(kernel, in_specs=jax.P(DATA_AXIS), out_specs=jax.P(DATA_AXIS), check_vma=False)
    return kernel(query, key, value, segments)
