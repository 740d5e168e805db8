"""BERT's masking (Devlin et al. 2019, section 3.1) in two steps: choose positions, then corrupt them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Rate = float | Array


def choose_tokens(key: Array, maskable: Array, rate: Rate) -> Array:
    """Flags `rate` of the `maskable` positions of a row; both are [L].

    The count is rounded up or down at random, as RoBERTa does, so that short rows keep the rate as well.

    >>> int(choose_tokens(jax.random.key(0), jnp.arange(24) >= 4, rate=0.15).sum())
    3
    """
    count_key, order_key = jax.random.split(key)
    rank = _shuffle_first(order_key, maskable).argsort()
    return maskable & (rank < _count(count_key, maskable, rate))


def choose_words(key: Array, maskable: Array, starts_word: Array, rate: Rate) -> Array:
    """As `choose_tokens`, but takes all pieces of a word or none; `starts_word` is [L] too.

    Words come in random order, and one that would overshoot the count is passed over, as in BERT's code.

    >>> starts = jnp.array([True, False, False, True, False, False])
    >>> chosen = choose_words(jax.random.key(0), jnp.ones(6, bool), starts, rate=0.5)
    >>> sorted(chosen.reshape(2, 3).sum(axis=1).tolist())
    [0, 3]
    """
    count_key, order_key = jax.random.split(key)
    word = number_words(maskable, starts_word)
    sizes = jnp.zeros(maskable.shape, jnp.int32).at[word].add(maskable.astype(jnp.int32))
    order = _shuffle_first(order_key, sizes > 0)
    sizes = sizes[order]
    count = _count(count_key, maskable, rate)

    def room(taken: Array) -> Array:
        return count - jnp.sum(sizes * taken)

    def fitting(taken: Array) -> Array:
        return ~taken & (sizes > 0) & (sizes <= room(taken))

    def take_run(taken: Array) -> Array:
        # A round takes words up to the first that overshoots, so a few rounds stand for a scan of all L.
        return taken | (fitting(taken) & (jnp.cumsum(sizes * fitting(taken)) <= room(taken)))

    taken = jax.lax.while_loop(lambda taken: fitting(taken).any(), take_run, jnp.zeros_like(maskable))
    return maskable & taken[order.argsort()][word]


def number_words(maskable: Array, starts_word: Array) -> Array:
    """Each piece's word, from 0. None reaches across a control token, or so across a document's edge."""
    return jnp.cumsum(maskable & (starts_word | ~jnp.roll(maskable, 1).at[0].set(False))) - 1


def corrupt_tokens(
    key: Array,
    tokens: Array,
    chosen: Array,
    *,
    mask_id: int,
    text_ids: ArrayLike,
    mask_share: float = 0.8,
    random_share: float = 0.1,
    frequencies: np.ndarray | None = None,
    leaders: Array | None = None,
) -> Array:
    """Masks, replaces or keeps each `chosen` token of a row. Unlike BERT, it swaps in only `text_ids`.

    They are equally likely unless they have `frequencies`. With `leaders`, each token shares the fate of the
    position named there, such as the first of its span.

    >>> row, key = jnp.array([7, 8, 9]), jax.random.key(0)
    >>> corrupt_tokens(key, row, row == 8, mask_id=4, text_ids=row, mask_share=1, random_share=0).tolist()
    [7, 4, 9]
    """
    action_key, swap_key = jax.random.split(key)
    action = jax.random.uniform(action_key, tokens.shape)
    action = action if leaders is None else action[leaders]
    if frequencies is None:
        swaps = jax.random.choice(swap_key, jnp.asarray(text_ids), tokens.shape)
    else:
        edges = np.cumsum(frequencies, dtype=np.float64)[:-1] / frequencies.sum()
        drawn = jnp.searchsorted(jnp.asarray(edges), jax.random.uniform(swap_key, tokens.shape))
        swaps = jnp.asarray(text_ids)[drawn]
    replaced = jnp.where(action < mask_share, mask_id, swaps)
    return jnp.where(chosen & (action < mask_share + random_share), replaced, tokens)


def most_chosen(maskable: int, rate: float) -> int:
    """The most positions that can be chosen among so many: room for this many never lowers the rate."""
    return max(1, math.ceil(round(rate * maskable, 6)))


def positions_of(chosen: Array, slots: int) -> tuple[Array, Array]:
    """Lists the chosen positions in a fixed number of `slots`, with flags for the slots that are in use.

    >>> [x.tolist() for x in positions_of(jnp.array([False, True, False, True]), 3)]
    [[1, 3, 0], [True, True, False]]
    """
    # Sorting keeps a sharded batch where it is; `top_k` would gather it.
    positions = jnp.argsort(~chosen, stable=True)[:slots]
    return positions, chosen[positions]


def _count(key: Array, maskable: Array, rate: Rate) -> Array:
    expected = rate * maskable.sum()
    return jnp.floor(expected).astype(jnp.int32) + (jax.random.uniform(key) < expected % 1)


def _shuffle_first(key: Array, wanted: Array) -> Array:
    """The indices of `wanted` in random order, then the others."""
    return jnp.where(wanted, jax.random.uniform(key, wanted.shape), 2).argsort()
