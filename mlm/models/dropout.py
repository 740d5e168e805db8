"""Dropout that costs a few integer operations a value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_STRIDE = np.uint32(0x9E3779B1)  # An odd number near 2^32 over the golden ratio, which spreads a count out.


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

    def acts(self, rate: float) -> bool:
        return self._seeds is not None and rate > 0

    def __call__(self, x: Array, rate: float, part: Array | int = 0) -> Array:
        """`part` numbers the equal pieces of one array, where a loop drops from them in turn."""
        if self._seeds is None or not rate:
            return x
        self._since += 1
        size = math.prod(x.shape[1:])
        places = jnp.uint32(part) * np.uint32(size) + jnp.arange(size, dtype=jnp.uint32)
        starts = _scramble(self._seeds ^ _scramble(jnp.uint32(self.uses)))
        bits = _scramble(starts[:, None] + _STRIDE * places)
        return jnp.where(bits.reshape(x.shape) >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def other_keys(keys: Array | None) -> Array | None:
    """For a second stack of layers that is handed the same keys, and must not drop the same values."""
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, 0))(keys)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's last step, after which each bit of the result depends on all of the input."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
