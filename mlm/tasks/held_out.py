"""Which of a task's examples are held out, so that no copy of one is trained on."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import xxhash

from mlm.console import log
from mlm.text.readers.examples import Captioned, Collection, Labelled, Question, Related
from mlm.text.store.copies import MAX_COPIED_SHARE, canonical

MIN_HELD_OUT = 30  # Different examples. With fewer, an accuracy may be off by over 0.18 (95% interval).
MAX_HELD_OUT = 2_000
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_SHARE = 0.25

Texts = Callable[[Any], Sequence[str]]
"""A task's `texts`."""


def hold_out(examples: list[Any], texts: Texts) -> tuple[list[Any], list[Any]]:
    """The examples to train on and to measure on; none of the latter if enough cannot be spared.

    Whole groups are drawn by their text alone, so every seed and every order of the file gives the same.
    """
    wanted = max(MIN_HELD_OUT, min(int(HELD_OUT_SHARE * len(examples)) + 1, MAX_HELD_OUT))
    room = min(int(MAX_HELD_OUT_SHARE * len(examples)), 4 * wanted)
    keys = _keys(examples, texts)
    for groups in _groupings(keys, is_question=isinstance(examples[0], Question)):
        _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        if 2 * sizes[sizes <= room].sum() >= len(examples):
            break
    different = np.bincount(groups[np.unique(_mixed(keys).sum(axis=1), return_index=True)[1]])
    chosen, count, distinct = np.zeros(len(sizes), bool), 0, 0
    for group, size in enumerate(sizes.tolist()):
        if count + size <= room:
            chosen[group], count, distinct = True, count + size, distinct + different[group]
        if count >= wanted and distinct >= MIN_HELD_OUT:
            break
    if distinct < MIN_HELD_OUT:
        return examples, []
    log.info(f"Holding out {count:,} of the {len(examples):,} examples, since data.valid names none.")
    return _parted(examples, chosen[groups])


def hold_out_as_version_1(examples: list[Any], texts: Texts) -> tuple[list[Any], list[Any]]:
    """By the exact first text, unless too many share one; then by all of them."""

    def lot(example: Any, count: int | None) -> int:
        return example.image.digest if isinstance(example, Captioned) else _hash(*texts(example)[:count])

    wanted = min(int(HELD_OUT_SHARE * len(examples)) + 1, MAX_HELD_OUT)
    for count in (1, None):
        lots = [lot(each, count) for each in examples]
        last = sorted(lots)[wanted - 1]
        if sum(each <= last for each in lots) <= 2 * wanted:
            break
    last = -1 if last == max(lots) else last
    return _parted(examples, np.array([each <= last for each in lots]))


def without_copies(train: list[Any], valid: list[Any] | Collection, texts: Texts) -> list[Any] | None:
    """`train` less the copies of `valid`'s examples, or None if it is hardly anything else.

    A pair that shares only one text is no copy: published splits, such as GLUE's, have many of those.
    """
    ours = _keys(train, texts)
    if isinstance(valid, Collection):
        queries = np.array([_hash(canonical(query.text)) for query in valid.queries], np.uint64)
        are_copies = np.isin(ours[:, 0], queries)
    elif isinstance(train[0], Question | Captioned):  # By the passage or the image.
        are_copies = np.isin(ours[:, 0], _keys(valid, texts)[:, 0])
    else:
        are_copies = np.isin(_mixed(ours).sum(axis=1), _mixed(_keys(valid, texts)).sum(axis=1))
    if are_copies.mean() > MAX_COPIED_SHARE:
        return None
    if count := int(are_copies.sum()):
        log.info(f"Not training on {count:,} of the {len(train):,} examples, whose text is in data.valid.")
    return _parted(train, are_copies)[0]


def count_different(examples: list[Any] | Collection, texts: Texts) -> int:
    """How many examples there are, without copies."""
    if isinstance(examples, Collection):
        return len(examples.queries)
    return len(np.unique(_mixed(_keys(examples, texts)).sum(axis=1)))


def _parted(examples: list[Any], are_out: np.ndarray) -> tuple[list[Any], list[Any]]:
    return list(compress(examples, ~are_out)), list(compress(examples, are_out))


def _keys(examples: list[Any], texts: Texts) -> np.ndarray:
    """[examples, 2]: hashes of the first and the second input. A single text stands for both."""

    def of(example: Any) -> tuple[int, int]:
        if isinstance(example, Captioned):  # Unrelated images share captions, so a caption links none.
            return example.image.digest, _hash(str(example.image.digest), example.caption)
        inputs = example.texts if isinstance(example, Labelled) else texts(example)
        inputs = inputs[:2] if isinstance(example, Related) else inputs  # Negatives would link everything.
        hashes = [_hash(canonical(text)) for text in inputs]
        return hashes[0], hashes[-1]

    return np.fromiter(map(of, examples), np.dtype((np.uint64, 2)), len(examples))


def _groupings(keys: np.ndarray, *, is_question: bool) -> Iterator[np.ndarray]:
    """Each example's group, by ever weaker ties, for data in which the stronger tie most of it together."""
    whole = _mixed(keys).sum(axis=1)  # The same for a swapped pair.
    yield _linked(keys[:, 0], keys[:, 1])
    yield _linked(keys[:, 0], whole)
    if not is_question:  # A passage is never on both sides.
        yield _linked(keys[:, 1], whole)
        yield whole


def _linked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A random number for each example, which it shares with all that a chain of keys leads to."""
    import scipy.sparse.csgraph  # Every command would wait for it.

    keys, nodes = np.unique(np.concatenate([first, second]), return_inverse=True)
    ends = nodes[: len(first)], nodes[len(first) :]
    graph = scipy.sparse.coo_array((np.ones(len(first), bool), ends), (len(keys), len(keys)))
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    least = keys[np.unique(components, return_index=True)[1]]
    return _mixed(least)[components[ends[0]]]  # Unmixed, large groups would tend to come first.


def _mixed(keys: np.ndarray) -> np.ndarray:
    """Multiplicative hashing, by 2^64 over the golden ratio (Knuth)."""
    return (keys ^ keys >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)


def _hash(*texts: str) -> int:
    return xxhash.xxh64_intdigest("\n".join(texts).encode(errors="replace"))
