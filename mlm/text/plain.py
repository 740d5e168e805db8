"""Documents in plain text files."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from mlm.text.parts import PART_CHARACTERS, Part, cut_point
from mlm.text.streams import Tally, read_lines, read_start

LAYOUTS = {
    "line": "each line is a document",
    "paragraph": "blank lines separate documents",
    "file": "each file is a document",
}


def guess_layout(path: Path, encoding: str) -> str:
    """`paragraph` if a blank line lies between two lines of text at the start of the file, else `line`."""
    runs = itertools.groupby(bool(line.strip()) for line in read_start(path, encoding))
    return "paragraph" if sum(is_text for is_text, _ in runs) > 1 else "line"


def read_plain(path: Path, layout: str, encoding: str, tally: Tally) -> Iterator[Part]:
    """Yields the documents of a file, holding no more than two parts' worth of it at a time."""
    held: list[str] = []
    size, continues, previous_number = 0, False, 0
    lines = read_lines(path, encoding, tally, limit=PART_CHARACTERS)
    for number, line in lines:
        is_blank = not line.strip() and number != previous_number and len(line) < PART_CHARACTERS - 1
        ends_line = line.endswith("\n")
        previous_number = number
        held.append(line.rstrip() + "\n" if ends_line else line)
        size += len(held[-1])
        while size > PART_CHARACTERS:
            text = "".join(held)
            cut = cut_point(text, 0)
            if part := _part(text[:cut], continues):
                yield part
                continues = True
            held, size = [text[cut:]], len(text) - cut
        if (layout == "line" and ends_line) or (layout == "paragraph" and is_blank):
            if part := _part("".join(held), continues):
                yield part
            elif layout == "line" and not continues:
                tally.dropped["blank lines"] += 1
            held, size, continues = [], 0, False
    if part := _part("".join(held), continues):
        yield part


def _part(text: str, continues: bool) -> Part | None:
    text = text.rstrip() if continues else text.strip()
    return Part(text, continues) if text else None
