"""Losses per position, for objectives to sum."""

import jax
import jax.numpy as jnp
from jax import Array


def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each position's loss in nats, and whether its target is the top guess; `logits` is [..., V].

    >>> losses, right = cross_entropy(jnp.log(jnp.array([[0.25, 0.75]])), jnp.array([1]))
    >>> round(float(losses[0]), 4), bool(right[0])
    (0.2877, True)
    """
    top = jax.lax.stop_gradient(logits.max(axis=-1))
    wanted = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    # Comparing with the maximum, which the loss needs anyway, spares an argmax over the vocabulary.
    return jnp.log(jnp.exp(logits - top[..., None]).sum(axis=-1)) + top - wanted, wanted >= top


def label_cross_entropy(logits: Array, labels: Array) -> Array:
    """Against a class for each position, [...], or soft labels, [..., C]."""
    if labels.ndim == logits.ndim:
        return -(labels * jax.nn.log_softmax(logits)).sum(axis=-1)
    return cross_entropy(logits, labels)[0]
