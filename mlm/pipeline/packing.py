"""Packs documents into rows of one length."""

import bisect
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from mlm.errors import UserError
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import SpecialIds

FRAME = 2  # An opening and a closing token stand around each document, or part of one, in a row.

Rows = dict[str, np.ndarray]
"""At least `tokens` and `segments`, both [B, L]. Segments number a row's documents from 1; padding is 0."""


class Part(NamedTuple):
    """As much of a document as lies in one row: the store's tokens from `start` to `stop`."""

    document: int
    start: int
    stop: int


class PackedRows:
    """The documents end to end, cut wherever a row is full; a cut document goes on in the next row.

    Picture all tokens on one line, with a `gap` between documents that leaves room for their frames. Row `r`
    holds the `r`-th stretch of the line, which once framed is never longer than `length`. So the store's
    offsets are the whole packing table, for any length, and a row is one binary search away.
    """

    spare = 0
    """Places in each row that a subclass keeps for tokens of its own."""

    def __init__(
        self, store: TokenStore, length: int, special: SpecialIds, *, opened: bool = True, gap: int = FRAME
    ) -> None:
        """Documents that are not `opened` have a closing token alone."""
        if opened and special.start is None:
            raise UserError("the tokenizer has no opening token such as [CLS], which every document needs.")
        self.store, self.length, self.special = store, length, special
        self._opening, self._gap = np.array([special.start] * opened, np.int32), gap
        # A plain view, which is several times quicker to index than a memory map.
        self._tokens, self._offsets = store.tokens, np.asarray(store.offsets)
        self._documents = len(store.offsets) - 1
        self._stretch = length - opened - 1 - self.spare
        self._selection: tuple[frozenset[int], bool] = frozenset(), False  # Documents; whether they show.

    def __len__(self) -> int:
        return -(-(len(self._tokens) + self._gap * (self._documents - 1)) // self._stretch)

    def take(self, indices: Iterable[int], seed: Sequence[int] = ()) -> Rows:
        """The rows at `indices`, where -1 gives a row of padding. Random choices follow from `seed`."""
        rows = [self._row(int(index), seed) for index in indices]
        self.store.release_pages()
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def without(self, documents: np.ndarray) -> Self:
        """The same rows, with padding in place of those documents."""
        return self._selecting(documents, False)

    def only(self, documents: np.ndarray) -> Self:
        """The same rows, with padding in place of all other documents."""
        return self._selecting(documents, True)

    def touching(self, documents: np.ndarray) -> np.ndarray:
        """The rows that hold some of those `documents`, which are sorted."""
        first, stop = runs_of(documents).T
        begin, end = self._offsets[first] + self._gap * first, self._offsets[stop] + self._gap * (stop - 1)
        return _ranges(begin // self._stretch, -(-end // self._stretch))

    def filled_by(self, documents: np.ndarray) -> np.ndarray:
        """The rows that hold nothing but those `documents`, which are sorted."""
        first, stop = runs_of(documents).T
        # From the end of the document before each run to the start of the one after.
        begin = np.maximum(self._offsets[first] + self._gap * (first - 1), 0)
        after = (self._offsets[stop] + self._gap * stop) // self._stretch
        return _ranges(-(-begin // self._stretch), np.where(stop == self._documents, len(self), after))

    def split(self, held_out: np.ndarray) -> tuple[Self, Self]:
        """The rows to train on and to measure on. They differ only if a row can borrow another's text."""
        return self, self

    def overlapping(self, others: "PackedRows", indices: np.ndarray) -> np.ndarray:
        """Those of these rows that share text with rows `indices` of the same store at another length."""
        begin, end = indices * others._stretch, (indices + 1) * others._stretch
        return _ranges(begin // self._stretch, np.minimum(-(-end // self._stretch), len(self)))

    def parts(self, index: int) -> Iterator[Part]:
        """Yields the parts of documents that lie in one row."""
        begin, end = index * self._stretch, (index + 1) * self._stretch
        selected, shown = self._selection
        document = bisect.bisect_right(range(self._documents), begin, key=self._start_on_line) - 1
        while index >= 0 and document < self._documents and self._start_on_line(document) < end:
            first, last = self._offsets[document : document + 2].tolist()
            gaps = self._gap * document
            part = Part(document, max(first, begin - gaps), min(last, end - gaps))
            if part.start < part.stop and (document in selected) == shown:
                yield part
            document += 1

    def _selecting(self, documents: np.ndarray, shown: bool) -> Self:
        rows = copy.copy(self)
        rows._selection = frozenset(documents.tolist()), shown
        return rows

    def _start_on_line(self, document: int) -> int:
        return int(self._offsets[document]) + self._gap * document

    def _row(self, index: int, seed: Sequence[int]) -> Rows:
        return self._frame(self._texts(list(self.parts(index))))

    def _texts(self, parts: list[Part]) -> list[np.ndarray]:
        """The tokens of a row's parts, which lie side by side in the store and so take one read."""
        if not parts:
            return []
        first = parts[0].start
        tokens = self._tokens[first : parts[-1].stop]
        return [tokens[part.start - first : part.stop - first] for part in parts]

    def _frame(self, texts: list[np.ndarray]) -> Rows:
        tokens, segments = np.full(self.length, self.special.pad, np.int32), np.zeros(self.length, np.int32)
        filled = 0
        for segment, text in enumerate(texts, 1):
            first = filled + len(self._opening)
            closing = first + len(text)
            tokens[filled:first] = self._opening
            tokens[first:closing] = text
            tokens[closing] = self.special.end
            segments[filled : closing + 1] = segment
            filled = closing + 1
        return {"tokens": tokens, "segments": segments}


def runs_of(numbers: np.ndarray) -> np.ndarray:
    """[runs, 2]: where each run of consecutive `numbers` starts and stops.

    >>> runs_of(np.array([2, 3, 7])).tolist()
    [[2, 4], [7, 8]]
    """
    return np.setxor1d(numbers, numbers + 1).reshape(-1, 2)


def _ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, int), *map(np.arange, starts, stops)]))
