"""What an objective's terms are made of: batches, their random keys, losses, and sums with counts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Batch = dict[str, Array]

BASELINE = "baseline_"
"""Before a metric's name, it gives that of the same metric for a guess that has learnt nothing."""


class Term(NamedTuple):
    """A sum and a count, divided once over the whole batch: all devices and all microbatches."""

    total: Array
    n: Array

    @classmethod
    def of(cls, values: ArrayLike, counted: Array) -> "Term":
        """Sums and counts the `values` where `counted`, of the same shape, is true."""
        return cls(jnp.where(counted, values, 0).sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32))


def row_keys(seed: ArrayLike, step: ArrayLike, rows: ArrayLike) -> tuple[Array, Array]:
    """Keys for corruption and for dropout that depend on nothing but a row's global number and the step."""
    step_key = jax.random.fold_in(jax.random.key(seed), step)
    keys = jax.vmap(lambda row: jax.random.split(jax.random.fold_in(step_key, row)))(jnp.asarray(rows))
    return keys[:, 0], keys[:, 1]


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
