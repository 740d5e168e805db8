"""What corruption takes and a loss gives: batches, their random keys, and sums with counts."""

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
