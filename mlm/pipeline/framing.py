"""From a task's texts to items that fit the model: by truncating with a count, or by windows."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from mlm.console import log
from mlm.pipeline.items import UNTAGGED, Item
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.coverage import unknown_words
from mlm.text.tokenizers.truncation import leading_ids

NOTABLE_UNKNOWN_SHARE = 0.1
MAX_TOKENS_COMPARED = 100_000

Ids = np.ndarray | Sequence[int]


class Framer:
    """Tokenizes texts, adds special tokens and truncates them to `length`."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer, self.length = tokenizer, length
        special = tokenizer.special
        self._opening = [] if special.start is None else [special.start]
        self._between, self._closing = [special.end] * tokenizer.separators, [special.end]
        self.text_start = len(self._opening)
        self._seen = self._truncated = 0
        self._counts = np.zeros(tokenizer.size, np.int64)

    def ids(self, texts: Iterable[str]) -> list[np.ndarray]:
        """The first `length + 1` ids of each text: enough to tell that it does not fit."""
        return list(leading_ids(self._tokenizer, texts, self.length + 1))

    def room(self, *, pair: bool = False) -> int:
        """The tokens of text that one item can hold."""
        return self.length - len(self._opening + self._closing + self._between * pair)

    def frame(self, first: Ids, second: Ids | None = None) -> Item:
        """Puts the control tokens around a text or a pair. If need be, the longer text loses its end."""
        room, size = self.room(pair=second is not None), 0 if second is None else len(second)
        self.count(truncated=len(first) + size > room)
        kept = min(len(first), max(room - size, (room + (len(first) > size)) // 2))
        if second is None:
            item = Item(_joined(self._opening, first[:kept], self._closing))
        else:
            parts = self._opening, first[:kept], self._between, second[: room - kept], self._closing
            item = Item(_joined(*parts), sum(map(len, parts[:3])))
        np.add.at(self._counts, item.tokens, 1)
        return item

    def frame_tagged(self, ids: Ids, tags: np.ndarray) -> Item:
        """As `frame`, with a whole or real number for each of `ids`. The control tokens get -1."""
        if len(tags) != len(ids):
            raise ValueError(f"frame_tagged needs a tag for each of the {len(ids)} ids, not {len(tags)}.")
        kept = tags[: self.room()].astype(np.float32 if tags.dtype.kind == "f" else np.int32)
        return self.frame(ids)._replace(tags=np.pad(kept, (self.text_start, 1), constant_values=UNTAGGED))

    def frame_texts(self, inputs: Sequence[Sequence[str]], prefix: str = "") -> list[Item]:
        """Each of `inputs` is one text or a pair."""
        ids = iter(self.ids(_with_prefix(inputs, prefix)))
        encoded = [[next(ids) for _ in texts] for texts in inputs]
        if self.room(pair=True) % 2:
            # Of two texts that both overflow, the longer keeps the odd token, as in transformers.
            tied = [n for n, each in enumerate(encoded) if each[1:] and min(map(len, each)) > self.length]
            texts = _with_prefix((inputs[number] for number in tied), prefix)
            sizes = map(len, leading_ids(self._tokenizer, texts, MAX_TOKENS_COMPARED))
            for number in tied:
                if next(sizes) > next(sizes):
                    encoded[number][1] = encoded[number][1][:-1]
        return [self.frame(*each) for each in encoded]

    def count(self, *, truncated: bool) -> None:
        """Notes one more input for `report`."""
        self._seen, self._truncated = self._seen + 1, self._truncated + truncated

    def report(self, what: str = "inputs") -> None:
        """Says what the model has not seen since the last report: truncated text, and unknown words."""
        if self._truncated:
            log.info(f"Truncated {self._truncated:,} of {self._seen:,} {what} to {self.length:,} tokens.")
        if (share := unknown_words(self._tokenizer, self._counts)) >= NOTABLE_UNKNOWN_SHARE:
            log.warning(f"{share:.0%} of the words in the {what} are unknown to this model's tokenizer.")
        self._seen = self._truncated = self._counts[:] = 0


def _with_prefix(inputs: Iterable[Sequence[str]], prefix: str) -> Iterable[str]:
    return (prefix * (number == 0) + text for texts in inputs for number, text in enumerate(texts))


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
