"""Data augmentation: words are swapped for others like them, and a teacher says what the text now means."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def swap_tokens(
    key: Array, tokens: Array, segments: Array, neighbours: ArrayLike, *, rate: float, spared: float = 0.0
) -> Array:
    """Swaps each of `tokens` [L], with chance `rate`, for one of its `neighbours` [V, candidates].

    A share `spared` of the documents in `segments` [L] stay as they are (Jiao et al. 2020, algorithm 1).

    >>> neighbours = jnp.array([[0], [2], [1]])  # Id 0 stands for itself, and so is never swapped.
    >>> swap_tokens(jax.random.key(0), jnp.array([0, 1, 2]), jnp.ones(3, int), neighbours, rate=1).tolist()
    [0, 2, 1]
    """
    neighbours = jnp.asarray(neighbours)
    choose_key, spare_key, pick_key = jax.random.split(key, 3)
    chosen = jax.random.bernoulli(choose_key, float(rate), tokens.shape) & (segments > 0)
    is_spared = jax.random.bernoulli(spare_key, spared, tokens.shape)[segments - 1]
    picks = jax.random.randint(pick_key, tokens.shape, 0, neighbours.shape[1])
    return jnp.where(chosen & ~is_spared, neighbours[tokens, picks], tokens)
