"""Packs documents into rows of one length."""

import bisect
from collections.abc import Iterable

import numpy as np

from mlm.errors import UserError
from mlm.text.store import TokenStore
from mlm.text.tokenizers import SpecialIds

FRAME = 2  # An opening and a closing token stand around each document, or part of one, in a row.

Rows = dict[str, np.ndarray]
"""`tokens` and `segments`, both [B, L]. Segments number a row's documents from 1; padding is 0."""


class PackedRows:
    """The documents end to end, cut wherever a row is full; a cut document goes on in the next row.

    Picture all tokens on one line, with a gap of `FRAME` between documents. Row `r` holds the stretch from
    `r * (length - FRAME)` to the next such mark, which once framed is never longer than `length`. So the
    store's offsets are the whole packing table, for any length, and a row is one binary search away.
    """

    def __init__(self, store: TokenStore, length: int, special: SpecialIds) -> None:
        if special.start is None:
            raise UserError("the tokenizer has no opening token such as [CLS], which every document needs.")
        self.store, self.length, self._special = store, length, special
        # Plain views, which are several times quicker to index than memory maps.
        self._tokens, self._offsets = np.asarray(store.tokens), np.asarray(store.offsets)
        self._documents = len(store.offsets) - 1
        self._stretch = length - FRAME

    def __len__(self) -> int:
        return -(-(len(self._tokens) + FRAME * (self._documents - 1)) // self._stretch)

    def take(self, indices: Iterable[int]) -> Rows:
        """The rows at `indices`. An index of -1 gives a row of padding."""
        indices = list(indices)
        tokens = np.full((len(indices), self.length), self._special.pad, np.int32)
        segments = np.zeros_like(tokens)
        for row, index in enumerate(indices):
            if index >= 0:
                self._write(int(index), tokens[row], segments[row])
        self.store.release_pages()
        return {"tokens": tokens, "segments": segments}

    def _start_on_line(self, document: int) -> int:
        return int(self._offsets[document]) + FRAME * document

    def _write(self, index: int, tokens: np.ndarray, segments: np.ndarray) -> None:
        begin, end = index * self._stretch, (index + 1) * self._stretch
        document = bisect.bisect_right(range(self._documents), begin, key=self._start_on_line) - 1
        filled = segment = 0
        while document < self._documents and self._start_on_line(document) < end:
            first, last = self._offsets[document : document + 2].tolist()
            part = self._tokens[max(first, begin - FRAME * document) : min(last, end - FRAME * document)]
            if len(part):
                segment += 1
                closing = filled + 1 + len(part)
                tokens[filled], tokens[closing] = self._special.start, self._special.end
                tokens[filled + 1 : closing] = part
                segments[filled : closing + 1] = segment
                filled = closing + 1
            document += 1
