"""Many vectors, a block at a time: finding the nearest, and writing them to a file."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlm import files
from mlm.console import SECONDS_BETWEEN_PLAIN_LINES, log

VECTORS_START = rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)"


class Passages(NamedTuple):
    vectors: np.ndarray  # [passages, D], of some documents in turn.
    starts: np.ndarray  # [documents]: the row of each one's first passage.


class Ranking(NamedTuple):
    scores: np.ndarray
    rows: np.ndarray  # The documents' numbers in the corpus.


def normalised(vectors: np.ndarray) -> np.ndarray:
    """Rows of length 1, whose products are cosines. A row of zeros stays one."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def comparable(vectors: np.ndarray, similarity: str) -> np.ndarray:
    """Rows whose products are their `cosine` or their `dot` product."""
    return normalised(vectors) if similarity == "cosine" else vectors


def nearest(queries: np.ndarray, blocks: Iterable[np.ndarray], top: int) -> tuple[np.ndarray, np.ndarray]:
    """The `top` largest products of each query [Q, D] with the rows of all `blocks`, and those rows' numbers.

    Both are [Q, top], best first, or narrower if there are fewer rows. Of equals, the earlier row wins.

    >>> nearest(np.array([[1.0]]), [np.array([[2.0], [5.0]]), np.array([[5.0], [3.0]])], top=3)
    (array([[5., 5., 3.]]), array([[1, 2, 3]]))
    """
    return largest((queries @ block.T for block in blocks), top)


def nearest_documents(
    queries: np.ndarray, blocks: Iterable[Passages], top: int, allowed: np.ndarray | None = None
) -> list[Ranking]:
    """As `nearest`, by each document's best passage, and among those that a flag in `allowed` lets in."""

    def scores() -> Iterator[np.ndarray]:
        seen = 0
        for vectors, starts in blocks:
            products = queries @ vectors.T
            best = products if len(starts) == len(vectors) else np.maximum.reduceat(products, starts, axis=1)
            yield best if allowed is None else best[:, allowed[seen : seen + len(starts)]]
            seen += len(starts)

    found, rows = largest(scores(), top)
    return list(map(Ranking, found, rows if allowed is None else np.flatnonzero(allowed)[rows]))


def largest(blocks: Iterable[np.ndarray], top: int) -> tuple[np.ndarray, np.ndarray]:
    """The `top` largest in each row of one or more `blocks` that lie side by side, and their columns."""
    scores, rows, seen = list[np.ndarray](), list[np.ndarray](), 0
    for block in blocks:
        best = _largest(block, top)
        joined = np.hstack([*scores, np.take_along_axis(block, best, axis=1)])
        order = np.argsort(-joined, axis=1, kind="stable")[:, :top]
        scores = [np.take_along_axis(joined, order, axis=1)]
        rows = [np.take_along_axis(np.hstack([*rows, seen + best]), order, axis=1)]
        seen += block.shape[1]
    return scores[0], rows[0]


def _largest(products: np.ndarray, top: int) -> np.ndarray:
    """The columns of each row's `top` largest, in rising order. `argpartition` would break ties by chance."""
    if not (top := min(top, products.shape[1])):
        return np.empty(products.shape, np.int64)
    least = np.partition(products, -top, axis=1)[:, -top, None]
    above, level = products > least, products == least
    room = top - above.sum(axis=1, keepdims=True)
    return np.nonzero(above | (level & (level.cumsum(axis=1) <= room)))[1].reshape(-1, top)


def with_count(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Says now and then how many vectors have passed. A stream has no total for a bar to show."""
    count, said = 0, time.monotonic()
    for block in blocks:
        count += len(block)
        if time.monotonic() - said >= SECONDS_BETWEEN_PLAIN_LINES:
            log.info(f"Embedded {count:,} texts so far.")
            said = time.monotonic()
        yield block


def write_vectors(path: Path, blocks: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes blocks [N, D] as one float32 `.npy` array, whole or not at all, and returns its shape."""
    count = width = 0
    with files.atomically(path) as draft, draft.open("wb") as file:

        def write_header() -> None:
            # NumPy pads a header so that the first axis can grow in place.
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            np.lib.format.write_array_header_1_0(file, header)

        for block in blocks:
            if not file.tell():
                width = block.shape[1]
                write_header()
            file.write(block.astype("<f4", copy=False).tobytes())
            count += len(block)
        file.seek(0)
        write_header()
    return count, width
