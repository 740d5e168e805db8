"""Corruptions that sample other tokens: from a generator's guesses, or from a token's neighbours."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def sample_tokens(draws: Array, logits: Array, allowed: ArrayLike) -> Array:
    """Samples `allowed` ids at temperature 1. `logits` is [..., V], and `draws` [..., 2] uniform numbers.

    One draw picks a block of the vocabulary and the other a token in it. That is the distribution of the
    Gumbel trick, without a random number for every logit. ELECTRA corrupts so (Clark et al. 2020, section 2).

    >>> logits = jnp.log(jnp.array([0.1, 0.2, 0.3, 0.4]))
    >>> int(sample_tokens(jnp.array([0.9, 0.1]), logits, jnp.ones(4, bool)))
    2
    """
    *batch, vocabulary = logits.shape
    block = 1 << math.ceil(math.log2(vocabulary) / 2)
    logits = jnp.where(jnp.asarray(allowed), logits, -jnp.inf)
    chances = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    blocks = jnp.pad(chances, [(0, 0)] * len(batch) + [(0, -vocabulary % block)]).reshape(*batch, -1, block)
    which = _pick(draws[..., 0], blocks.sum(axis=-1))
    inside = jnp.take_along_axis(blocks, which[..., None, None], axis=-2)[..., 0, :]
    return which * block + _pick(draws[..., 1], inside)


def _pick(draws: Array, chances: Array) -> Array:
    # Asking for a chance above zero keeps rounding in the sums from ever picking a forbidden id.
    reached = jnp.where(chances > 0, jnp.cumsum(chances, axis=-1), -1)
    return (reached >= draws[..., None] * reached.max(axis=-1, keepdims=True)).argmax(axis=-1)


def swap_tokens(
    key: Array, tokens: Array, segments: Array, neighbours: ArrayLike, *, rate: float, spared: float = 0.0
) -> Array:
    """Swaps each of `tokens` [L], with chance `rate`, for one of its `neighbours` [V, candidates].

    This augments the data for a teacher to label. A share `spared` of the documents in `segments` [L] stay
    as they are (Jiao et al. 2020, algorithm 1).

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
