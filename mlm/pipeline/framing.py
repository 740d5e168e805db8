"""From a task's texts to items that fit the model: by truncating with a count, or by windows."""

import itertools
from collections.abc import Sequence

import numpy as np

from mlm.console import log
from mlm.pipeline.items import Item
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.pipeline import valid_unicode

_TEXTS_AT_ONCE = 4_096

Ids = np.ndarray | Sequence[int]


class Framer:
    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer, self.length = tokenizer, length
        special = tokenizer.special
        self._opening = [] if special.start is None else [special.start]
        self._between, self._closing = [special.end] * tokenizer.separators, [special.end]
        self.text_start = len(self._opening)
        self._seen = self._truncated = 0

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [valid_unicode(text) for text in texts[start : start + _TEXTS_AT_ONCE]]
            tokens, lengths = self._tokenizer.encode_batch(some)
            edges = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
            encoded += [tokens[first:after] for first, after in edges]
        return encoded

    def room(self, *, pair: bool = False) -> int:
        """The tokens of text that one item can hold."""
        return self.length - len(self._opening + self._closing + self._between * pair)

    def frame(self, first: Ids, second: Ids | None = None) -> Item:
        """Puts the control tokens around a text or a pair. If need be, the longer text loses its end."""
        room, size = self.room(pair=second is not None), 0 if second is None else len(second)
        self.count(truncated=len(first) + size > room)
        kept = min(len(first), max(room - size, (room + (len(first) > size)) // 2))
        if second is None:
            return Item(_joined(self._opening, first[:kept], self._closing))
        parts = self._opening, first[:kept], self._between, second[: room - kept], self._closing
        return Item(_joined(*parts), sum(map(len, parts[:3])))

    def frame_texts(self, inputs: Sequence[Sequence[str]], prefix: str = "") -> list[Item]:
        """Each of `inputs` is one text or a pair."""
        ids = iter(self.ids([prefix * (n == 0) + text for each in inputs for n, text in enumerate(each)]))
        return [self.frame(*(next(ids) for _ in texts)) for texts in inputs]

    def count(self, *, truncated: bool) -> None:
        self._seen, self._truncated = self._seen + 1, self._truncated + truncated

    def report(self, what: str = "inputs") -> None:
        """Says how many were truncated since the last report, if any."""
        if self._truncated:
            log.info(f"Truncated {self._truncated:,} of {self._seen:,} {what} to {self.length:,} tokens.")
        self._seen = self._truncated = 0


def _joined(*parts: Ids) -> np.ndarray:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")


def windows(size: int, room: int, stride: int) -> list[range]:
    """Stretches of at most `room` that begin `stride` apart, and cover all of `size`.

    >>> windows(10, room=6, stride=3)
    [range(0, 6), range(3, 9), range(6, 10)]
    """
    return [range(start, min(start + room, size)) for start in range(0, max(size - room, 0) + stride, stride)]


def owners(spans: Sequence[range]) -> np.ndarray:
    """For each position, the number of the window in which it has the most context on its shorter side.

    >>> owners(windows(10, room=6, stride=3)).tolist()
    [0, 0, 0, 0, 0, 1, 1, 1, 2, 2]
    """
    middles = [(before.stop + after.start - 1) / 2 for before, after in itertools.pairwise(spans)]
    return np.searchsorted(middles, np.arange(spans[-1].stop))
