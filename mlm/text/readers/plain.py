"""Documents in plain text files, and cutting any giant document into parts, so that memory stays level."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlm.text.readers.streams import ReadStats, read_lines, stream_start

PART_CHARACTERS = 1_000_000
LAYOUTS = {
    "line": "each line is a document",
    "paragraph": "blank lines separate documents",
    "file": "each file is a document",
}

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


def guess_layout(path: Path, encoding: str) -> str:
    """`paragraph` if a blank line lies between two lines of text at the start of the file, else `line`."""
    runs = itertools.groupby(bool(line.strip()) for line in stream_start(path, encoding))
    paragraphs = (run for is_text, run in runs if is_text)
    return "paragraph" if len(list(itertools.islice(paragraphs, 2))) > 1 else "line"


def read_plain(path: Path, layout: str, encoding: str, stats: ReadStats) -> Iterator[Part]:
    """Yields the documents of a file, holding no more than two parts' worth of it at a time."""
    held: list[str] = []
    size, continues, previous_number = 0, False, 0
    by_line, by_paragraph = layout == "line", layout == "paragraph"
    for number, line in read_lines(path, encoding, stats, limit=PART_CHARACTERS):
        words, ends_line = line.rstrip(), line[-1:] == "\n"
        is_blank = not words and number != previous_number and len(line) < PART_CHARACTERS - 1
        previous_number = number
        if ends_line and len(words) + 1 < len(line):
            line = words + "\n"
        held.append(line)
        size += len(line)
        while size > PART_CHARACTERS:
            text = "".join(held)
            cut = cut_point(text, 0)
            if part := _part(text[:cut], continues):
                yield part
                continues = True
            held, size = [text[cut:]], len(text) - cut
        if (by_line and ends_line) or (by_paragraph and is_blank):
            if part := _part("".join(held), continues):
                yield part
            elif by_line and not continues:
                stats.dropped["blank lines"] += 1
            held, size, continues = [], 0, False
    if part := _part("".join(held), continues):
        yield part


def _part(text: str, continues: bool) -> Part | None:
    text = text.rstrip() if continues else text.strip()
    return Part(text, continues) if text else None
