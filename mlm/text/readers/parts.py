"""Cutting a giant document into parts, so that memory does not depend on its length."""

import re
from collections.abc import Iterator
from typing import NamedTuple

PART_CHARACTERS = 1_000_000

_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)


class Part(NamedTuple):
    """A whole document, or up to `PART_CHARACTERS` of a longer one."""

    text: str
    continues: bool
    """Whether it carries on the document of the part before."""


def cut_point(text: str, start: int) -> int:
    """Where the part that begins at `start` ends: after a line if one fits, else a word, else anywhere.

    The white space goes with the next part, since that is where tokenizers expect it.
    """
    end = start + PART_CHARACTERS
    if end >= len(text):
        return len(text)
    if (line_end := text.rfind("\n", start + 1, end)) > 0:
        return line_end
    words = _UP_TO_LAST_GAP.match(text, start, end)
    return words.end() if words else end


def split_document(text: str) -> Iterator[Part]:
    """Cuts a document into parts."""
    start = 0
    while start < len(text):
        end = cut_point(text, start)
        yield Part(text[start:end], continues=start > 0)
        start = end
