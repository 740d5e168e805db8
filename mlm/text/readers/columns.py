"""Choosing the column that holds the text to pretrain on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlm.errors import UserError
from mlm.text.readers.names import TEXT_NAMES

_TWO_WORDS = re.compile(r"[a-zA-Z][,.;:!?]?\s+[a-zA-Z]")


def choose_column(path: Path | str, rows: Sequence[Mapping[str, Any]], wanted: str) -> str | None:
    """The column called `wanted`, or by a known name, or the only one with text; None if there are no rows.

    >>> choose_column(Path("reviews.csv"), [{"id": "r1", "review": "Well worth it."}], "")
    'review'
    """
    if not (names := list(dict.fromkeys(name for row in rows for name in row))):
        return None

    def called(*choices: str) -> list[str]:
        return [name for name in names if name.strip().casefold() in choices]

    def holding(test: Callable[[Any], bool], among: list[str]) -> list[str]:
        return [name for name in among if any(test(row.get(name)) for row in rows)]

    if wanted:
        found = [wanted] if wanted in names else called(wanted.strip().casefold())
    else:
        found = called("text") or holding(has_letters, called(*TEXT_NAMES))
        found = found or holding(is_phrase, names) or holding(has_letters, names)
    if len(found) == 1:
        return found[0]
    problem = f"has no column {wanted!r}" if wanted else "has no one column that is clearly the text"
    raise UserError(
        f"{path} {problem}. It has {listed(names, 30)}; choose one with --config.data.column=NAME."
    )


def has_letters(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value[:1000]))


def is_phrase(value: Any) -> bool:
    # Chinese, Japanese and Thai put no spaces between words, but identifiers and labels are mostly ASCII.
    return has_letters(value) and (bool(_TWO_WORDS.search(value[:1000])) or not value[:1000].isascii())


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names from a user's file, fit for a message."""
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", ..." if len(names) > most else "")
