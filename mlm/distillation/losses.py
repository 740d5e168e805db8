"""How far a student is from its teacher, for each position. In every function the student comes first."""

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.heads import unit_length


def soft_targets(logits: Array, teachers: Array, temperature: float) -> Array:
    """KL(teacher || student) over the last axis, times the temperature squared (Hinton et al. 2015).

    >>> round(float(soft_targets(jnp.zeros(2), jnp.log(jnp.array([1.0, 9.0])), 2.0)), 4)
    0.5232
    """
    ours, theirs = (jax.nn.log_softmax(each / temperature) for each in (logits, teachers))
    return temperature**2 * (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)


def soft_cross_entropy(logits: Array, teachers: Array, temperature: float) -> Array:
    """TinyBERT's prediction loss (Jiao et al. 2020, equation 10)."""
    return -(jax.nn.softmax(teachers / temperature) * jax.nn.log_softmax(logits / temperature)).sum(axis=-1)


def cosine_distance(states: Array, teachers: Array) -> Array:
    return 1 - (unit_length(states) * unit_length(teachers)).sum(axis=-1)


def squared_error(values: Array, teachers: Array, axis: int = -1) -> Array:
    return jnp.square(values.astype(jnp.float32) - teachers).mean(axis=axis)
