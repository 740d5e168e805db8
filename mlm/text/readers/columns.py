"""Telling text from other cells, and quoting a file's own words in messages."""

import re
from collections.abc import Iterable
from typing import Any

_TWO_WORDS = re.compile(r"[a-zA-Z][,.;:!?]?\s+[a-zA-Z]")


def has_letters(value: Any) -> bool:
    """Whether a value is text with a letter in it."""
    return isinstance(value, str) and any(map(str.isalpha, value[:1000]))


def is_phrase(value: Any) -> bool:
    """Whether a value is text of several words."""
    # Chinese, Japanese and Thai put no spaces between words, but identifiers and labels are mostly ASCII.
    return has_letters(value) and (bool(_TWO_WORDS.search(value[:1000])) or not value[:1000].isascii())


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names from a user's file, fit for a message."""
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", ..." if len(names) > most else "")
