"""T5's span corruption (Raffel et al. 2020, section 3.1.4), on rows of several documents.

A raw row holds documents that each end in the end token. Spans of them are swapped for sentinels to give the
inputs, and listed behind those sentinels to give the targets.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class NoisePlan:
    """The lengths that follow from `inputs`, the tokens in a corrupted row. `rate` is at most a half.

    >>> plan = NoisePlan(512, rate=0.15, mean_span=3.0)
    >>> plan.raw, plan.targets, plan.spans
    (568, 114, 28)
    """

    inputs: int
    rate: float
    mean_span: float

    @functools.cached_property
    def noise_in(self) -> np.ndarray:
        """How many of n tokens are noise, for every n that could fit."""
        text = np.arange(2 * self.inputs + 2)
        return np.minimum(np.maximum(np.round(self.rate * text), 1), text // 2).astype(np.int32)

    @functools.cached_property
    def spans_in(self) -> np.ndarray:
        """How many spans k tokens of noise form."""
        noise = np.arange(self.noise_in[-1] + 1)
        return np.minimum(np.maximum(np.round(noise / self.mean_span), 1), noise).astype(np.int32)

    @functools.cached_property
    def raw(self) -> int:
        """The most tokens of one document whose corrupted form fits, end token and all."""
        corrupted = np.arange(len(self.noise_in)) - self.noise_in + self.spans_in[self.noise_in] + 1
        return int(np.flatnonzero(corrupted <= self.inputs)[-1])

    @property
    def spans(self) -> int:
        return int(self.spans_in[self.noise_in[self.raw]])

    @property
    def targets(self) -> int:
        return int(self.noise_in[self.raw]) + self.spans + 1

    @functools.cached_property
    def gap(self) -> int:
        """The raw tokens to give up for each further document, so that its sentinel and end always fit."""

        def fits(gap: int) -> bool:
            documents = np.arange(1, (self.raw + gap) // (gap + 1) + 1)
            text = self.raw - gap * (documents - 1)
            noise = self.noise_in[text]
            noisy = np.minimum(documents, noise)
            inputs = text - noise + np.maximum(self.spans_in[noise], noisy) + documents
            return bool((noise + 2 * noisy <= self.targets).all() and (inputs <= self.inputs).all())

        return next(filter(fits, itertools.count(2)))


def choose_noise(key: Array, is_text: Array, segments: Array, plan: NoisePlan) -> Array:
    """Flags the noise in a raw row. `is_text` is true for all of a document but its end; both are [raw + 1].

    Each document's noise and its other tokens are cut at random into equally many runs, which take turns.
    A random part of the first clean run then moves to the back, so that noise is not always last.
    """
    cut_key, move_key = jax.random.split(key)
    index, slots = jnp.arange(len(segments)), len(segments) + 1
    text = jnp.zeros(slots, jnp.int32).at[segments].add(is_text.astype(jnp.int32))
    noise, spans = (each[segments] for each in _budgets(text, plan))
    place = index - _first_of_equals(segments)

    # First all clean tokens, then all the noise; the runs are cut in this order and then dealt out.
    is_noise = is_text & (place >= text[segments] - noise)
    group = _first_of_equals(3 * segments + is_noise + 2 * ~is_text)
    lot = jnp.where(index == group, -1, jax.random.uniform(cut_key, index.shape))
    starts_run = jnp.lexsort((lot, group)).argsort() - group < spans
    run = jnp.cumsum(starts_run) - jnp.cumsum(starts_run)[group]

    opening = is_text & ~is_noise & (run == 0)
    movable = jnp.zeros(slots, jnp.int32).at[segments].add(opening.astype(jnp.int32))
    moved = opening & (place < jax.random.randint(move_key, (slots,), 0, movable + 1)[segments])
    turn = jnp.where(moved | ~is_text, 2 * slots, 2 * run + is_noise)
    return is_noise[jnp.lexsort((turn, index - place))]


def _budgets(text: Array, plan: NoisePlan) -> tuple[Array, Array]:
    """Each document's noise and spans. Rounding running sums gives a row of short ones the rate as well."""
    noise = jnp.diff(jnp.asarray(plan.noise_in)[jnp.cumsum(text * (text > 1))], prepend=0)
    noisy, total = (noise > 0).sum(), noise.sum()
    further = jnp.maximum(jnp.minimum(jnp.asarray(plan.spans_in)[total], plan.targets - total - noisy), noisy)
    further -= noisy
    claims = jnp.cumsum(jnp.maximum(noise - 1, 0))
    spans = 1 + jnp.diff(further * claims // jnp.maximum(claims[-1], 1), prepend=0)
    return noise, jnp.minimum(spans, jnp.minimum(noise, text - noise))


def split_at_sentinels(
    tokens: Array, segments: Array, noise: Array, plan: NoisePlan, *, sentinels: ArrayLike, pad_id: int
) -> dict[str, Array]:
    """Gives `inputs` and `targets` with their `input_segments` and `target_segments`.

    Each document starts again from the first of the `sentinels`. One without noise has no target.

    >>> tokens, noise = jnp.array([5, 6, 7, 8, 1]), jnp.array([False, True, True, False, False])
    >>> plan = NoisePlan(4, rate=0.5, mean_span=2.0)
    >>> row = split_at_sentinels(tokens, jnp.ones(5, int), noise, plan, sentinels=[99, 98], pad_id=0)
    >>> row["inputs"].tolist(), row["targets"].tolist()
    ([5, 99, 8, 1], [99, 6, 7, 1])
    """
    opens = noise & ~jnp.roll(noise, 1)  # No span wraps round, since a row never ends in noise.
    opened = jnp.cumsum(opens)
    opened -= (opened - opens)[_first_of_equals(segments)]
    marked = jnp.where(opens, jnp.asarray(sentinels)[opened - 1], tokens)
    ends = (segments > 0) & (jnp.diff(segments, append=0) != 0)

    def keep(values: Array, kept: Array, length: int, filler: int) -> Array:
        to = jnp.where(kept, jnp.cumsum(kept) - 1, length)
        return jnp.full(length, filler, values.dtype).at[to].set(values, mode="drop")

    def alternate(first: Array, second: Array) -> Array:
        return jnp.stack([first, second], axis=1).ravel()

    shown, told = (segments > 0) & (opens | ~noise), alternate(opens, noise | (ends & (opened > 0)))
    return {
        "inputs": keep(marked, shown, plan.inputs, pad_id),
        "input_segments": keep(segments, shown, plan.inputs, 0),
        "targets": keep(alternate(marked, tokens), told, plan.targets, pad_id),
        "target_segments": keep(jnp.repeat(segments, 2), told, plan.targets, 0),
    }


def _first_of_equals(values: Array) -> Array:
    """For each position, where its unbroken run of one value begins."""
    return jax.lax.cummax(jnp.where(values != jnp.roll(values, 1), jnp.arange(len(values)), 0))
