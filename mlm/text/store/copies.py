"""Finding copies of a text, whatever their case, spacing and Unicode form."""

import contextlib
import functools
import re
import sys
import unicodedata
from collections.abc import Iterator

import numpy as np
import xxhash

from mlm.errors import UserError
from mlm.files import read_json, write_json
from mlm.text.digests import digest_of
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

MAX_COPIED_SHARE = 0.9
"""Training data with more copies of the held-out data than this is that data."""
MIN_LETTERS = 32  # Shorter documents, such as headings, recur in any fresh text too.

_UNSEEN = re.compile("[\\s\u00ad\u200b-\u200f\u2060\ufeff]+")
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.
_TOKENS_AT_ONCE = 1 << 21
_MIN_REMEMBERED_TOKENS = 1 << 27


def canonical(text: str) -> str:
    """What all copies of a text share.

    >>> canonical(" Caf\u00e9 au  lait") == canonical("CAFE\u0301 AU LAIT")
    True
    """
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    # `sub` makes an object of every word, which for a giant text takes 15 times its memory.
    return "".join(_UNSEEN.sub("", text[at : at + 100_000]) for at in range(0, len(text), 100_000))


class CopyFinder:
    """Knows a document by a polynomial hash of its letters (Karp and Rabin), however it was tokenized.

    That hash can be put together from those of the tokens, so a store is searched without its text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [
            canonical(tokenizer.surface(token)) if is_text else ""
            for token, is_text in enumerate(tokenizer.is_text)
        ]
        # Bytes that are only part of a character all read alike, so their ids stand in.
        letters = [
            [sys.maxunicode + 1 + token] if "\ufffd" in piece else list(map(ord, piece))
            for token, piece in enumerate(pieces)
        ]
        self._hashes = np.array([functools.reduce(_appended, each, 0) for each in letters], np.uint64)
        self._lengths = np.array([len(each) for each in letters])
        powers = range(self._lengths.max() + 1)
        self._up = np.array([pow(_BASE, n, 2**64) for n in powers], np.uint64)[self._lengths]
        self._down = np.array([pow(_BASE, -n, 2**64) for n in powers], np.uint64)[self._lengths]
        self._known = np.zeros(0, np.uint64)

    def add(self, store: TokenStore, first: int, stop: int) -> None:
        """Makes known the documents from `first` to `stop - 1`."""
        found = [
            self._hash(ids, starts)[np.add.reduceat(self._lengths[ids], starts) >= MIN_LETTERS]
            for _, ids, starts in _chunks(store, first, stop)
        ]
        self._known = np.unique(np.concatenate([self._known, *found]))

    def find(self, store: TokenStore) -> np.ndarray:
        """The numbers of the documents in `store` that are known. A large store is searched only once."""
        note = store.directory / f"copies-{digest_of(xxhash.xxh3_128_hexdigest(self._known.data))}.json"
        with contextlib.suppress(UserError):
            return np.array(read_json(note), int)
        copies = [np.zeros(0, int)]
        for first, ids, starts in _chunks(store, 0, len(store.offsets) - 1 if len(self._known) else 0):
            hashes = self._hash(ids, starts)
            nearest = self._known.take(np.searchsorted(self._known, hashes), mode="clip")
            copies.append(first + np.flatnonzero(nearest == hashes))
            store.release_pages()
        found = np.concatenate(copies)
        if len(store.tokens) >= _MIN_REMEMBERED_TOKENS:
            with contextlib.suppress(UserError):  # The cache may be read-only.
                write_json(note, found.tolist())
        return found

    def _hash(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Each letter is weighed by the base to the power of the letters after it in its document."""
        sums = np.add.reduceat(self._hashes[ids] * np.cumprod(self._down[ids]), starts)
        return sums * np.cumprod(np.multiply.reduceat(self._up[ids], starts))


def _appended(hashed: int, letter: int) -> int:
    return (hashed * _BASE + letter) % 2**64


def _chunks(store: TokenStore, first: int, stop: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The first document's number, the ids, and where each starts. A giant is known by its beginning."""
    offsets = np.asarray(store.offsets)
    while first < stop:
        begin = int(offsets[first])
        end = int(np.searchsorted(offsets, begin + _TOKENS_AT_ONCE, side="right")) - 1
        end = min(max(end, first + 1), stop)
        ids = store.tokens[begin : min(int(offsets[end]), begin + _TOKENS_AT_ONCE)]
        yield first, ids, offsets[first:end] - begin
        first = end
