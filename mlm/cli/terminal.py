"""What the verbs print: safe text, colours, tables and JSON."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def printable(text: str) -> str:
    r"""Spells out control characters, so that corpus text cannot steer the terminal.

    >>> print(printable("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    return text.translate(_CONTROLS)


def paint(text: str, colour: str) -> str:
    """Colours `text` for a terminal, and leaves it plain for a pipe or a file."""
    has_colour = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if has_colour else text


def aligned(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """Lays out a plain table, whose first columns hold `names` and are set to the left.

    >>> print(aligned([["task", "mean"], ["rte", "5.0"]]))
    task  mean
    rte    5.0
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))  # A Chinese character takes two columns.
        return cell + gap if at < names else gap + cell

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows)


def as_json(value: Any) -> str:
    """One line of JSON for a result, which may hold dataclasses and arrays."""
    return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else dataclasses.asdict(x))
