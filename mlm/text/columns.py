"""Choosing the column that holds the text."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlm.errors import UserError

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence")

_TWO_WORDS = re.compile(r"[a-zA-Z][,.;:!?]?\s+[a-zA-Z]")


def choose_column(path: Path | str, rows: Iterable[Mapping[str, Any]], wanted: str) -> str | None:
    """The column called `wanted`, or else the one that clearly holds text; None if there are no rows.

    >>> choose_column(Path("reviews.csv"), [{"id": "r1", "review": "Well worth it."}], "")
    'review'
    """
    names: dict[str, None] = {}
    with_letters, with_phrases = set(), set()
    for row in rows:
        for name, value in row.items():
            names[name] = None
            if isinstance(value, str) and any(map(str.isalpha, value[:1000])):
                with_letters.add(name)
                if is_phrase(value[:1000]):
                    with_phrases.add(name)
    if not names:
        return None

    def called(*choices: str) -> set[str]:
        return {name for name in names if name.strip().casefold() in choices}

    if wanted:
        guesses = [{wanted} & set(names), called(wanted.strip().casefold())]
    else:
        guesses = [called("text"), called(*TEXT_NAMES) & with_letters, with_phrases, with_letters]
    best = next(filter(None, guesses), set())
    if len(best) == 1:
        return best.pop()
    problem = f"has no column {wanted!r}" if wanted else "has no one column that is clearly the text"
    present = ", ".join(repr(name[:40]) for name in list(names)[:30]) + (", ..." if len(names) > 30 else "")
    raise UserError(f"{path} {problem}. It has {present}; choose one with --config.data.column=NAME.")


def is_phrase(value: str) -> bool:
    # Chinese, Japanese and Thai put no spaces between words, but identifiers and labels are mostly ASCII.
    return bool(_TWO_WORDS.search(value)) or not value.isascii()
