"""What tokenizers give, and how much text they take at once."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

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
