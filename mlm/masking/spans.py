"""SpanBERT's masking (Joshi et al. 2020, section 3.1): spans of whole words, and their boundaries."""

import jax
import jax.numpy as jnp
from jax import Array

from mlm.masking.tokens import Rate, number_words


def choose_spans(
    key: Array, maskable: Array, starts_word: Array, rate: Rate, *, stop: float = 0.2, longest: int = 10
) -> Array:
    """Flags spans of words until `rate` of the `maskable` pieces, rounded up, are chosen; all are [L].

    A span has a geometric number of words, renormalised to at most `longest`. It ends early at a control
    token, and the last one ends at the budget, even inside a word.

    >>> everywhere = jnp.ones(20, bool)
    >>> int(choose_spans(jax.random.key(0), everywhere, everywhere, rate=0.15).sum())
    3
    """
    order_key, length_key = jax.random.split(key)
    word, stretch = number_words(maskable, starts_word), jnp.cumsum(~maskable)
    turn = jax.random.uniform(order_key, maskable.shape)
    words_from = span_lengths(length_key, maskable.shape, stop, longest)
    budget = jnp.ceil(rate * maskable.sum() * (1 - 1e-6))  # In float32, 0.15 of 20 is a little over 3.

    def add_span(chosen: Array) -> Array:
        free = maskable & ~chosen
        anchor = jnp.where(free, turn, -1).argmax()
        onward = word - word[anchor]
        span = free & (stretch == stretch[anchor]) & (onward >= 0) & (onward < words_from[anchor])
        return chosen | (span & (jnp.cumsum(span) <= budget - chosen.sum()))

    return jax.lax.while_loop(lambda chosen: chosen.sum() < budget, add_span, jnp.zeros_like(maskable))


def span_lengths(key: Array, shape: tuple[int, ...], stop: float, longest: int) -> Array:
    """Geometric draws from 1 to `longest`. Clamping longer ones would raise the mean of 3.8 to 4.5."""
    chances = (1 - stop) ** jnp.arange(longest)
    return 1 + jax.random.choice(key, longest, shape, p=chances / chances.sum())


def span_edges(chosen: Array) -> tuple[Array, Array]:
    """For each chosen position, the first and the last of its unbroken span, so touching spans are one.

    >>> [edge.tolist()[1:3] for edge in span_edges(jnp.array([False, True, True, False]))]
    [[1, 1], [2, 2]]
    """
    index = jnp.arange(len(chosen))
    before = jax.lax.cummax(jnp.where(chosen, -1, index))
    after = jax.lax.cummin(jnp.where(chosen, len(chosen), index), reverse=True)
    return jnp.where(chosen, before + 1, index), jnp.where(chosen, after - 1, index)
