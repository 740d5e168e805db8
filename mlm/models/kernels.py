"""Attention within documents: plain, in blocks for long rows and local layers, or by a fused kernel.

Queries come already scaled. Padding is a document of its own, so no row of scores is ever empty.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import DATA_AXIS, SHARD_AXIS, TENSOR_AXIS, Compute, transposed
from mlm.models.dropout import AttentionDropout
from mlm.models.layers import padded, select
from mlm.models.layout import current_layout

LONGEST_WHOLE = 1_024  # Beyond this many keys, scores are computed twice rather than kept...
QUERY_BLOCK = 256  # ...for this many queries at a time.
_SCORES_IN_CACHE = 1 << 19  # A row with fewer does not repay a turn of a loop.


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
    if positions is None and window and segments.shape[1] > 3 * window:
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
    if compute.for_cpu and bias is None and drop is None and _outgrows_cache(query, key):
        return _row_by_row(compute, query, key, value, visible)
    return _all_rows(compute, query, key, value, visible, bias, drop)


def _all_rows(
    compute: Compute,
    query: Array,
    key: Array,
    value: Array,
    visible: Array,
    bias: Array | None = None,
    drop: Callable[[Array], Array] | None = None,
    heads_first: bool = False,
) -> Array:
    queries, keys = ("...htk", "...hlk") if heads_first else ("...thk", "...lhk")
    scores = compute.einsum(f"{queries},{keys}->...htl", query, key, jnp.float32)
    if bias is not None:
        scores += bias
    scores = jnp.where(visible[..., None, :, :], scores, jnp.finfo(jnp.float32).min)
    # The softmax's division is left to the result, which is the smaller, here and in the backward pass.
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = compute.einsum(f"...htl,{keys}->{queries}", drop(odds) if drop else odds, value, jnp.float32)
    sums = odds.sum(axis=-1, keepdims=True)
    return (mixed / (sums if heads_first else sums.swapaxes(-2, -3))).astype(compute.result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _row_by_row(compute: Compute, *inputs: Array) -> Array:
    """Keeps the scores in a CPU's cache. Training has to store them anyway, and takes all rows at once."""
    *vectors, visible = inputs
    kept = jnp.bfloat16 if compute.dtype == jnp.bfloat16 else jnp.float32  # As the next product takes them.

    def attend(row: tuple[list[Array], Array]) -> Array:
        (query, key, value), visible = row
        return _all_rows(compute, query, key, value, visible, heads_first=True).astype(kept)

    by_head = [transposed(x.astype(kept), (0, 2, 1, 3)) for x in vectors]
    return transposed(jax.lax.map(attend, (by_head, visible)), (0, 2, 1, 3)).astype(compute.result)


_row_by_row.defjvp(lambda compute, *both: jax.jvp(functools.partial(_all_rows, compute), *both))


def _outgrows_cache(query: Array, key: Array) -> bool:
    """Whether rows are better taken one at a time. A loop would gather those of several devices."""
    if query.ndim != 4 or len(query) == 1 or current_layout().devices > 1:
        return False
    return math.prod(query.shape[1:3]) * key.shape[1] >= _SCORES_IN_CACHE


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
        dropping = functools.partial(drop, queries=places, keys=keys) if drop else None
        return plain_attention(query, key, value, visible, compute, bias, dropping)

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
    query_blocks, keys, values = blocks(query), with_neighbours(key), with_neighbours(value)
    dropping = functools.partial(drop, queries=firsts + own, keys=firsts + around) if drop else None
    mixed = plain_attention(query_blocks, keys, values, visible, compute, drop=dropping)
    return mixed.reshape(batch, -1, *query.shape[2:])[:, :length]


def same_document(query_segments: Array, key_segments: Array) -> Array:
    """[..., T, L]: whether each query is in the same document as each key."""
    return query_segments[..., :, None] == key_segments[..., None, :]


def _pallas(*inputs: Any, **options: Any) -> Array:
    from mlm.models import gpu_attention  # Pallas is slow to import.

    return gpu_attention.attend(*inputs, **options)


def _cudnn(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    bias: Array | None = None,
    *,
    window: int,
    interpret: bool,
) -> Array:
    """It knows neither documents nor a window on both sides, so they come as a mask of every pair."""
    visible, places = segments[:, None, :, None] == segments[:, None, None, :], jnp.arange(segments.shape[1])
    if window:
        visible &= abs(places[:, None] - places) <= window
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias=None if bias is None else bias.astype(query.dtype),
        mask=visible,
        scale=1.0,
        implementation="xla" if interpret else "cudnn",
    )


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
    platform: str
    multiple: int  # It is given lengths that are multiples of this.
    takes_bias: bool = False
    takes_dropout: bool = False


FUSED = {  # Where none is timed, the first that works is taken.
    "pallas": Kernel(_pallas, "gpu", 64, takes_bias=True, takes_dropout=True),
    "cudnn": Kernel(_cudnn, "gpu", 64, takes_bias=True),
    "splash": Kernel(_splash, "tpu", 128),
}


def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    compute: Compute,
    window: int = 0,
    bias: Array | None = None,
    drop: AttentionDropout | None = None,
) -> Array:
    """As `attend`, at any length, by an accelerator's kernel, which never stores its scores."""
    kernel, (rows, length, heads, _) = FUSED[compute.attention], query.shape
    by_row, by_head = _axes_dividing(rows, DATA_AXIS, SHARD_AXIS), _axes_dividing(heads, TENSOR_AXIS)
    extras: dict[str, Any] = {}
    extra_specs = {}
    if bias is not None:
        extras["bias"] = jnp.pad(bias, [(0, 0)] * 2 + [(0, -length % kernel.multiple)] * 2)
        extra_specs["bias"] = jax.P(by_row if len(bias) == rows else None, by_head)
    if drop is not None:
        extras["drop"], extra_specs["drop"] = drop, jax.P(by_row, by_head)

    def attend(vectors: list[Array], segments: Array, extras: dict[str, Any]) -> Array:
        return kernel.attend(*vectors, segments, **extras, window=window, interpret=compute.interpret)

    run: Callable[..., Array] = attend
    if not jax.sharding.get_abstract_mesh().empty:
        # XLA cannot split a custom kernel, so each device is handed its own rows and heads.
        spec = jax.P(by_row, None, by_head)
        run = jax.shard_map(
            attend, in_specs=(spec, jax.P(by_row), extra_specs), out_specs=spec, check_vma=False
        )
    vectors = [padded(x, kernel.multiple) for x in (query, key, value)]
    # What is added is a document of its own, apart even from the row's padding.
    return run(vectors, padded(segments, kernel.multiple, -1), extras)[:, :length]


def _axes_dividing(count: int, *names: str) -> tuple[str, ...] | None:
    """Those of the named axes that the mesh has, if `count` divides among their devices."""
    sizes = {name: size for name, size in jax.sharding.get_abstract_mesh().shape.items() if name in names}
    return None if count % math.prod(sizes.values()) else tuple(sizes) or None
