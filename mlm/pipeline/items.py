"""Encoded inputs, and how they fill rows of few shapes. An item is never cut: it lies whole in one row.

Further shape in names: S, the slots for items in a row.
"""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlm.pipeline.packing import Rows
from mlm.text.tokenizers import SpecialIds

UNTAGGED = -1
SHORTEST_BUCKET = 32
MAX_ROWS = 32

Arrangement = list[list[int]]
"""For each row, the numbers of the items in it."""


class Item(NamedTuple):
    """What the encoder sees as one document: a text, a pair, or a window on a longer one."""

    tokens: np.ndarray  # With the opening and closing tokens.
    second: int = 0  # Where the second text of a pair begins.
    labels: Mapping[str, ArrayLike] = MappingProxyType({})
    tags: np.ndarray | None = None  # One for each token.
    target: np.ndarray | None = None  # What a decoder should write.


class Shape(NamedTuple):
    rows: int
    length: int
    slots: int
    target_length: int = 0


def shape_needed(items: Sequence[Item], arrangement: Arrangement, length: int) -> Shape:
    """The smallest shape that holds an arrangement."""
    written = (sum(len(t) for n in row if (t := items[n].target) is not None) for row in arrangement)
    return Shape(len(arrangement), length, max(map(len, arrangement)), max(written))


def lay_out(items: Sequence[Item], arrangement: Arrangement, shape: Shape, pad_id: int) -> Rows:
    """`tokens`, `segments` and `types` [B, L]; each item's `first` position and its labels, [B, S, ...].

    The item in slot s is segment s + 1, and `filled` [B, S] says which slots have one.
    """
    by_token, by_slot = (shape.rows, shape.length), (shape.rows, shape.slots)
    rows = {name: np.zeros(by_token, np.int32) for name in ("segments", "types")}
    rows |= {"tokens": np.full(by_token, pad_id, np.int32)}
    rows |= {"first": np.zeros(by_slot, np.int32), "filled": np.zeros(by_slot, bool)}
    for name, label in items[0].labels.items():
        rows[name] = np.zeros(by_slot + np.shape(label), np.asarray(label).dtype)
    if items[0].tags is not None:
        rows["tags"] = np.full(by_token, UNTAGGED, items[0].tags.dtype)
    if items[0].target is not None:
        rows["targets"], rows["target_segments"] = np.zeros((2, shape.rows, shape.target_length), np.int32)

    for row, numbers in enumerate(arrangement):
        end = written = 0
        for slot, item in enumerate(items[number] for number in numbers):
            start, end = end, end + len(item.tokens)
            rows["tokens"][row, start:end], rows["segments"][row, start:end] = item.tokens, slot + 1
            rows["first"][row, slot], rows["filled"][row, slot] = start, True
            if item.second:
                rows["types"][row, start + item.second : end] = 1
            for name, label in item.labels.items():
                rows[name][row, slot] = label
            if item.tags is not None:
                np.copyto(rows["tags"][row, start:end], item.tags)  # Refuses to round real numbers.
            if item.target is not None:
                place = row, slice(written, written := written + len(item.target))
                rows["targets"][place], rows["target_segments"][place] = item.target, slot + 1
    return rows


def spread(sizes: Sequence[int], length: int, rows: int = 1) -> Arrangement:
    """Evenly over so many `rows`, or as few more as it takes: longest first, each into the emptiest row.

    >>> spread([5, 2, 4, 3], length=7)
    [[0, 1], [2, 3]]
    """
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    rows = max(rows, -(-sum(sizes) // length))
    while True:
        arrangement: Arrangement = [[] for _ in range(rows)]
        loads = [(0, row) for row in range(rows)]
        for number in order:
            load, row = loads[0]
            if load and load + sizes[number] > length:
                break
            arrangement[row].append(number)
            heapq.heapreplace(loads, (load + sizes[number], row))
        else:
            return arrangement
        rows += 1 + rows // 32


class Pool:
    """Items that wait for a row, where any number of rows will do."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._waiting = sorted(range(len(sizes)), key=sizes.__getitem__)
        self._sizes = [sizes[number] for number in self._waiting]

    @property
    def longest(self) -> int:
        """0 once the pool is empty."""
        return self._sizes[-1] if self._sizes else 0

    def take_row(self, length: int, slots: int) -> Iterator[int]:
        """Fills a row, each time with the longest item that still fits.

        >>> list(Pool([5, 2, 4, 3]).take_row(length=8, slots=4))
        [0, 3]
        """
        while slots and (fitting := bisect.bisect_right(self._sizes, length)):
            length, slots = length - self._sizes.pop(fitting - 1), slots - 1
            yield self._waiting.pop(fitting - 1)


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds up to a power of two, so that few shapes are ever compiled.

    >>> [bucket(size) for size in (1, 3, 64, 65)]
    [1, 4, 64, 128]
    """
    return max(smallest, 1 << int(size - 1).bit_length())


def padded_batches(
    inputs: Sequence[Sequence[int]], positions: int, extra: int = 0, longest: int = 1 << 30
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Yields the indices of inputs of like length, with their tokens and segments. Spare rows are padding.

    A batch has at most so many `positions`, counting an `extra` number for each row.
    """
    waiting = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
    while waiting:
        length = min(bucket(len(inputs[waiting[-1]]), SHORTEST_BUCKET), longest)
        rows = min(MAX_ROWS, bucket(len(inputs)))
        while rows > 1 and rows * (length + extra) > positions:
            rows //= 2
        indices, waiting[-rows:] = waiting[-rows:], []
        tokens, segments = np.zeros((2, rows, length), np.int32)
        for row, index in enumerate(indices):
            tokens[row, : len(inputs[index])], segments[row, : len(inputs[index])] = inputs[index], 1
        yield indices, tokens, segments


def framed_row(ids: Iterable[int], special: SpecialIds, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """One text's tokens and segments, both [1, L], where L is its bucket but at most `longest`."""
    framed = np.array([special.start, *ids, special.end], np.int32)
    padding = (0, min(bucket(len(framed), SHORTEST_BUCKET), longest) - len(framed))
    tokens = np.pad(framed, padding, constant_values=special.pad)
    return tokens[None], np.pad(np.ones_like(framed), padding)[None]
