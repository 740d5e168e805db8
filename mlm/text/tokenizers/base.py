"""The interface that every kind of tokenizer offers."""

import abc
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from mlm.errors import UserError

MASK = "[MASK]"
MAX_CHARACTERS = 5_000_000
"""Of a text that is encoded whole, with offsets. The libraries need over 100 bytes for each."""
BATCH_CHARACTERS = 250_000 * min(os.cpu_count() or 1, 64)
CHARACTERS_PER_TEXT = 32
"""A text costs the tokenizer about as much memory as this many characters, however short it is."""

_Text = TypeVar("_Text")


@dataclasses.dataclass(frozen=True)
class SpecialIds:
    """The ids with a role. A vocabulary that lacks one (T5 has no `start` or `mask`) holds None there."""

    pad: int
    start: int | None
    end: int
    mask: int | None
    unknown: int | None


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Token ids, and for each the `(start, end)` of the characters that it stands for."""

    ids: list[int]
    offsets: list[tuple[int, int]]


class Tokenizer(abc.ABC):
    """Turns text into ids and back. No method adds the opening and closing tokens: rows do."""

    kind: str
    """`sentencepiece`, `wordpiece` or `bpe`."""
    size: int
    """Ids run from 0 to `size - 1`."""
    special: SpecialIds
    separators: int
    """How many `end` tokens stand between the two texts of a pair: one, or two as RoBERTa has it."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A hex digest that differs whenever some text would get other ids. It survives save and load."""

    @property
    @abc.abstractmethod
    def is_text(self) -> np.ndarray:
        """[size] flags: false for control, unknown and reserved ids, which are never drawn or predicted."""

    @property
    @abc.abstractmethod
    def starts_word(self) -> np.ndarray:
        """[size] flags: whether a piece begins a word. Raises `UserError` if the vocabulary cannot tell."""

    @property
    @abc.abstractmethod
    def sentinels(self) -> np.ndarray:
        """The ids of T5's `<extra_id_0>`, `<extra_id_1>` and so on, if the vocabulary has them."""

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encodes corpus text on all cores: the ids of all texts end to end, and how many each text has.

        Text that spells a control token stays text.
        """

    @abc.abstractmethod
    def encode(self, text: str) -> Encoding:
        """Encodes one text as `encode_batch` does, with character offsets. See `check_length`."""

    @abc.abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[Encoding]:
        """As `encode` for each text, on all cores."""

    @abc.abstractmethod
    def encode_query(self, text: str) -> Encoding:
        """As `encode`, but each `[MASK]`, or the vocabulary's own spelling of it, is exactly the mask id."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without control tokens."""

    @abc.abstractmethod
    def piece(self, token_id: int) -> str:
        """The vocabulary's own spelling of one id, such as `##ing` or `[CLS]`."""

    @abc.abstractmethod
    def surface(self, token_id: int) -> str:
        """How one id reads in running text: with a leading space if it starts a word, and no markers."""

    @abc.abstractmethod
    def save(self, directory: Path) -> None:
        """Writes files into `directory` (made if missing) from which `load_tokenizer` restores this."""

    @abc.abstractmethod
    def export(self, directory: Path, *, max_length: int, token_types: bool) -> None:
        """Writes files into `directory` from which transformers' `AutoTokenizer` gives the same ids.

        `token_types` says whether the model is told which text of a pair a token belongs to.
        """

    @abc.abstractmethod
    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A copy with one new id, after the old ones, for each of `words` that is not yet a single piece."""

    @abc.abstractmethod
    def with_sentinels(self, count: int) -> "Tokenizer":
        """A copy in T5's manner: it has no opening token, and sentinels count down from a new last id."""


def check_length(text: str) -> str:
    """Returns `text`, unless it is too long to be encoded whole."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(
            f"the text that begins {text[:40]!r} has {len(text):,} characters. All of it would be read, "
            f"and the limit for that is {MAX_CHARACTERS:,}; split it into several texts."
        )
    return text


def in_batches(texts: Iterable[_Text], size: Callable[[_Text], int]) -> Iterator[list[_Text]]:
    """Enough text at a time to keep all cores busy, and no more."""
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + size(text) + CHARACTERS_PER_TEXT) >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
