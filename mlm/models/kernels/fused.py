"""The attention kernels of accelerators, which never store their scores, behind one call."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.compute import DATA_AXIS, SHARD_AXIS, TENSOR_AXIS, Compute
from mlm.models.dropout import AttentionDropout
from mlm.models.layers import padded


def _pallas(*inputs: Any, **options: Any) -> Array:
    from mlm.models.kernels import gpu_attention  # Pallas is slow to import.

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
    """Vectors are [B, L, H, K], at any length; `segments` is [B, L] and `bias` [B or 1, H, L, L]."""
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
