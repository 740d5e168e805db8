"""Ways of telling a model where its tokens are.

Documents lie unbroken in a row, so the relative kinds work on row indices and only learned positions restart.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mlm.models.layers import LayerFactory


def positions_in_documents(segments: Array) -> Array:
    """Counts from 0 at the start of each document; `segments` and the result are [B, L].

    >>> positions_in_documents(jnp.array([[1, 1, 1, 2, 2, 0]])).tolist()
    [[0, 1, 2, 0, 1, 0]]
    """
    index = jax.lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    starts = segments != jnp.roll(segments, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(starts, index, 0), axis=1)


def rotary_speeds(head_width: int, base: float) -> np.ndarray:
    """The radians by which each of a head's pairs turns from one token to the next."""
    half = head_width // 2
    return 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)


def rotate(
    x_BLHK: Array, length: int, base: float, positions: Array | None = None, for_cpu: bool = False
) -> Array:
    """RoPE (Su et al. 2021), pairing each head's two halves. `positions` says where `x` was taken."""
    angles = np.arange(length, dtype=np.float32)[:, None, None] * rotary_speeds(x_BLHK.shape[-1], base)
    cos, sin = jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles))
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    return (_turn_both_ways if for_cpu else _turn)(x_BLHK, cos, sin)


def _turn(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _turn_back(angles: tuple[Array, Array], gradient: Array) -> tuple[Array, None, None]:
    """The gradient comes with its heads first. Fused with the turn, that transpose is not vectorised."""
    flat = jax.lax.optimization_barrier(gradient.reshape(-1, math.prod(gradient.shape[2:])))
    return _turn(flat.reshape(gradient.shape), angles[0], -angles[1]), None, None


_turn_both_ways = jax.custom_vjp(_turn)
_turn_both_ways.defvjp(lambda x, *angles: (_turn(x, *angles), angles), _turn_back)


def distance_buckets(distances: np.ndarray, buckets: int, furthest: int, *, causal: bool) -> np.ndarray:
    """T5's buckets (Raffel et al. 2020) for key minus query: exact nearby, logarithmic further off.

    >>> distance_buckets(np.array([-200, -16, -1, 0, 1, 200]), 32, 128, causal=False).tolist()
    [15, 10, 1, 0, 17, 31]
    """
    per_side = buckets if causal else buckets // 2
    gap = np.maximum(-distances, 0) if causal else np.abs(distances)
    exact = per_side // 2
    share = np.log(np.maximum(gap, exact) / exact) / math.log(furthest / exact)
    # Powers of two fall on a bucket's edge, and rounding must not push them below it.
    far = np.minimum(exact + (share * (per_side - exact) + 1e-9).astype(int), per_side - 1)
    return np.where(gap < exact, gap, far) + (0 if causal else per_side * (distances > 0))


def log_buckets(distances: np.ndarray, buckets: int, furthest: int) -> np.ndarray:
    """DeBERTa v2's signed buckets (He et al. 2021).

    >>> log_buckets(np.array([-511, 5, 129, 256]), 256, 512).tolist()
    [-255, 5, 129, 192]
    """
    exact, gap = buckets // 2, np.abs(distances)
    share = np.log(np.maximum(gap, exact) / exact) / math.log((furthest - 1) / exact)
    far = exact + np.ceil(share * (exact - 1) - 1e-9).astype(int)
    return np.sign(distances) * np.where(gap <= exact, gap, far)


class BucketBias(nnx.Module):
    """A learned attention bias per head and distance bucket, shared by a stack's layers."""

    def __init__(self, factory: LayerFactory, *, causal: bool = False) -> None:
        arch = factory.architecture
        self.buckets, self.furthest, self.causal = arch.relative_buckets, arch.relative_distance, causal
        self.table = factory.table(arch.relative_buckets, arch.heads)

    def __call__(self, length: int) -> Array:
        """Returns [H, L, L]."""
        by_distance = distance_buckets(
            np.arange(1 - length, length), self.buckets, self.furthest, causal=self.causal
        )
        index = jnp.arange(length)
        return self.table(jnp.asarray(by_distance))[index - index[:, None] + length - 1].transpose(2, 0, 1)


class DistanceTable(nnx.Module):
    """The vectors of disentangled attention, one per distance, shared by all layers."""

    def __init__(self, factory: LayerFactory) -> None:
        arch = factory.architecture
        self.buckets, self.furthest = arch.relative_buckets, arch.relative_distance
        self.span = self.buckets or self.furthest
        self.table = factory.table(2 * self.span, arch.width)
        self.norm = factory.norm(arch.width) if arch.relative_norm else None

    def __call__(self, length: int) -> Array:
        """Returns [2L + 1, D], for query minus key from -L to L."""
        distances = np.arange(-length, length + 1)
        if self.buckets:
            distances = log_buckets(distances, self.buckets, self.furthest)
        vectors = self.table(jnp.asarray(np.clip(distances + self.span, 0, 2 * self.span - 1)))
        return vectors if self.norm is None else self.norm(vectors)


def by_offset(scores: Array) -> Array:
    """Turns [..., L, 2L] scores per offset, from 1 - L up, into [..., L, L] scores per pair.

    Reading the flat array in rows that are one shorter shifts each row by one, so no gather is needed.

    >>> by_offset(jnp.array([[-1, 0, 1, 2], [-1, 0, 1, 2]])).tolist()
    [[0, 1], [-1, 0]]
    """
    *batch, length, _ = scores.shape
    shifted = scores.reshape(*batch, -1)[..., length - 1 : -1]
    return shifted.reshape(*batch, length, 2 * length - 1)[..., :length]
