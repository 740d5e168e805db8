"""Padding to powers of two, so that few shapes are ever compiled."""

from collections.abc import Iterable

import numpy as np

from mlm.text.tokenizers import SpecialIds

SHORTEST_BUCKET = 32


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds up to a power of two.

    >>> [bucket(size) for size in (1, 3, 64, 65)]
    [1, 4, 64, 128]
    """
    return max(smallest, 1 << int(size - 1).bit_length())


def framed_row(ids: Iterable[int], special: SpecialIds, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """One text's tokens and segments, both [1, L], where L is its bucket but at most `longest`."""
    framed = np.array([special.start, *ids, special.end], np.int32)
    padding = (0, min(bucket(len(framed), SHORTEST_BUCKET), longest) - len(framed))
    tokens = np.pad(framed, padding, constant_values=special.pad)
    return tokens[None], np.pad(np.ones_like(framed), padding)[None]
