"""Padding to powers of two, so that few shapes are ever compiled."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mlm.text.tokenizers import SpecialIds

SHORTEST_BUCKET = 32
MAX_ROWS = 32


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds up to a power of two.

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
