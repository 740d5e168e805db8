"""Attention within documents: plain, in blocks for long rows and local layers, or by a fused kernel.

Queries come already scaled. Padding is a document of its own, so no row of scores is ever empty.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import Compute
from mlm.models.dropout import AttentionDropout
from mlm.models.kernels.fused import fused_attention
from mlm.models.layers import padded, select

LONGEST_WHOLE = 1_024  # Beyond this many keys, scores are computed twice rather than kept...
QUERY_BLOCK = 256  # ...for this many queries at a time.


def attend(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    compute: Compute,
    *,
    positions: Array | None = None,
    window: int = 0,
    bias: Array | None = None,
    drop: AttentionDropout | None = None,
) -> Array:
    """Self-attention by the path that suits. Vectors are [B, L, H, K], and `bias` [B or 1, H, T, L].

    Queries that stand only at `positions` [B, T] take a plain path. No model has both a window and a bias.
    """
    if positions is None and compute.attention != "plain":
        return fused_attention(query, key, value, segments, compute, window, bias, drop)
    if positions is None and window:
        return local_attention(query, key, value, segments, window, compute, drop)
    return document_attention(
        query, key, value, segments, compute, positions=positions, window=window, bias=bias, drop=drop
    )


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


def document_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    compute: Compute,
    *,
    positions: Array | None = None,
    window: int = 0,
    bias: Array | None = None,
    drop: AttentionDropout | None = None,
) -> Array:
    """Plain attention whose memory, but for a bias, grows linearly with length.

    Queries stand at `positions` [B, T], or everywhere.
    """
    length, count = segments.shape[1], query.shape[1]
    keys = jnp.arange(length)
    places, documents = keys[None] if positions is None else positions, select(segments, positions)

    def attend(query: Array, documents: Array, places: Array) -> Array:
        visible = same_document(documents, segments)
        if window:
            visible &= abs(places[..., None] - keys) <= window
        return plain_attention(query, key, value, visible, compute, bias, _between(drop, places, keys))

    if length <= LONGEST_WHOLE or count <= QUERY_BLOCK or bias is not None:
        return attend(query, documents, places)

    def blocks(x: Array) -> Array:
        return padded(x, QUERY_BLOCK).reshape(len(x), -1, QUERY_BLOCK, *x.shape[2:]).swapaxes(0, 1)

    again = jax.checkpoint(attend, prevent_cse=False)  # The loop keeps the two passes apart.
    mixed = jax.lax.map(lambda block: again(*block), (blocks(query), blocks(documents), blocks(places)))
    return mixed.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])[:, :count]


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    window: int,
    compute: Compute,
    drop: AttentionDropout | None = None,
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

    own, around = jnp.arange(window), jnp.arange(-window, 2 * window)
    documents = segments + 1  # The margins are zeros, and not even padding may see them.
    visible = same_document(blocks(documents), with_neighbours(documents))
    visible &= abs(around - own[:, None]) <= window
    firsts = jnp.arange(0, length, window)[:, None]
    mixed = plain_attention(
        blocks(query),
        with_neighbours(key),
        with_neighbours(value),
        visible,
        compute,
        drop=_between(drop, firsts + own, firsts + around),
    )
    return mixed.reshape(batch, -1, *query.shape[2:])[:, :length]


def _between(drop: AttentionDropout | None, queries: Array, keys: Array) -> Callable[[Array], Array] | None:
    return None if drop is None else functools.partial(drop, queries=queries, keys=keys)


def same_document(query_segments: Array, key_segments: Array) -> Array:
    """[..., T, L]: whether each query is in the same document as each key."""
    return query_segments[..., :, None] == key_segments[..., None, :]
