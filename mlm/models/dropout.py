"""Dropout that costs a few integer operations a value."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_STRIDE = np.uint32(0x9E3779B1)  # An odd number near 2^32 over the golden ratio, which spreads a count out.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionDropout:
    """One layer's draw. A weight's fate follows from its head's seed and its two positions alone.

    So a kernel can make each tile's mask where it needs it, and every path drops the same weights.
    """

    seeds: Array  # [B, H]
    rate: float = dataclasses.field(metadata={"static": True})

    def __call__(self, weights: Array, queries: Array, keys: Array) -> Array:
        """`weights` are [B, ..., H, T, L], of the positions `queries` [..., T] and `keys` [..., L]."""
        seeds = jnp.expand_dims(self.seeds, (*range(1, weights.ndim - 3), -2, -1))
        return drop_pairs(weights, self.rate, seeds, queries[..., None, :, None], keys[..., None, None, :])


def drop_pairs(weights: Array, rate: float, seeds: Array, queries: Array, keys: Array) -> Array:
    """Drops attention `weights` by seed and by position of query and key, all of which broadcast."""
    return _drop(weights, rate, seeds, (queries.astype(jnp.uint32) << 16) + keys.astype(jnp.uint32))


class Dropout:
    """Dropout for one forward pass, with a key per row so that no draw depends on how a batch is split.

    Without keys it does nothing, which is how models run outside training. A row's key gives one random
    number, and the rest are hashes of it: a Threefry draw for every value takes longer than the layer does.
    """

    def __init__(self, keys: Array | None) -> None:
        self._seeds = None if keys is None else jax.vmap(jax.random.bits)(keys)
        self.uses = 0

    @property
    def uses(self) -> Array | int:
        """The number of draws so far, which a loop over layers carries from turn to turn."""
        return self._earlier + self._since

    @uses.setter
    def uses(self, count: Array | int) -> None:
        # Only the plain number changes with a draw, since that may happen inside an inner loop's trace.
        self._earlier, self._since = count, 0

    def __call__(self, x: Array, rate: float) -> Array:
        if self._seeds is None or not rate:
            return x
        places = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
        return _drop(x, rate, jnp.expand_dims(self._draw(self._seeds), range(1, x.ndim)), places)

    def for_attention(self, rate: float, heads: int) -> AttentionDropout | None:
        """Draws the dropout of one layer's attention weights, or None if none is dropped."""
        if self._seeds is None or not rate:
            return None
        seeds = _hash(self._draw(self._seeds)[:, None], jnp.arange(heads, dtype=jnp.uint32))
        return AttentionDropout(seeds, rate)

    def _draw(self, seeds: Array) -> Array:
        """A new seed for each row."""
        self._since += 1
        # Stored, or each kernel that drops would hold this count, and be compiled anew for every layer.
        return jax.lax.optimization_barrier(_scramble(seeds ^ _scramble(jnp.uint32(self.uses))))


def other_keys(keys: Array | None) -> Array | None:
    """For a second stack of layers that is handed the same keys, and must not drop the same values."""
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, 0))(keys)


def _drop(x: Array, rate: float, seeds: Array, places: Array) -> Array:
    return jnp.where(_hash(seeds, places) >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def _hash(seeds: Array, places: Array) -> Array:
    return _scramble(seeds + _STRIDE * places)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's last step, after which each bit of the result depends on all of the input."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
