"""Flax's LayerNorm and RMSNorm, with fewer passes over memory on a CPU."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import optimization_barrier as stored

from mlm.models.compute import EXACT, Compute


class _Norm(nnx.Module):
    scale: Any
    epsilon: float

    def computed_as(self, compute: Compute) -> Self:
        self.for_cpu = compute.for_cpu
        return self

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if not self.for_cpu or mask is not None:
            return super().__call__(x, mask=mask)
        y = _normalise(isinstance(self, LayerNorm), self.epsilon, x.astype(jnp.float32), self.scale[...])
        return y if (bias := getattr(self, "bias", None)) is None else y + bias[...]


class LayerNorm(_Norm, nnx.LayerNorm):
    """Ba et al. 2016."""


class RMSNorm(_Norm, nnx.RMSNorm):
    """Zhang and Sennrich 2019."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalise(centres: bool, epsilon: float, x: Array, scale: Array) -> Array:
    return _forward(centres, epsilon, x, scale)[0]


def _forward(centres: bool, epsilon: float, x: Array, scale: Array) -> tuple[Array, tuple]:
    x = stored(x - x.mean(axis=-1, keepdims=True) if centres else x)
    factor = stored(jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon))
    return x * factor * scale, (x, factor, scale)


def _backward(centres: bool, _: float, saved: tuple, gradient: Array) -> tuple[Array, Array]:
    """Its sums are products with vectors: before a reduction, XLA's CPU library writes out each broadcast."""
    x, factor, scale = saved
    gradient = stored(gradient)
    product = stored(gradient * x)

    def mean(values: Array, weight: Array) -> Array:
        return stored(EXACT.einsum("...d,d->...", values, scale)[..., None] * weight / len(scale))

    to_x = gradient * scale * factor - x * mean(product, factor**3)
    to_scale = EXACT.einsum("n,nd->d", factor.ravel(), product.reshape(factor.size, -1))
    return to_x - mean(gradient, factor) if centres else to_x, to_scale


_normalise.defvjp(_forward, _backward)
