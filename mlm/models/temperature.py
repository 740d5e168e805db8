"""The learned factor by which a contrastive loss multiplies cosines (Radford et al. 2021, section 2.5)."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import HeadSpec

TEMPERATURE = HeadSpec(kind="temperature", outputs=0)
LOG_SCALE = "heads.temperature.log_scale"
LARGEST_SCALE = 100.0

_LARGEST_LOG = math.log(LARGEST_SCALE)


class Temperature(nnx.Module):
    def __init__(self) -> None:
        self.log_scale = nnx.Param(jnp.zeros(1))

    def scale(self) -> Array:
        """One over the temperature: a scalar from 1 to 100."""
        return scale_of(self.log_scale[...])


def scale_of(log_scale: Array) -> Array:
    """The factor for cosines that a stored `log_scale` stands for."""
    return jnp.exp(_clamped(log_scale[0]))


@jax.custom_vjp
def _clamped(log_scale: Array) -> Array:
    """Beyond a bound it keeps any gradient that leads back. A plain clip would hold it there for good."""
    return jnp.clip(log_scale, 0, _LARGEST_LOG)


def _backward(log_scale: Array, gradient: Array) -> tuple[Array]:
    leads_out = jnp.where(gradient < 0, log_scale >= _LARGEST_LOG, log_scale <= 0)
    return (jnp.where(leads_out, 0, gradient),)


_clamped.defvjp(lambda log_scale: (_clamped(log_scale), log_scale), _backward)
