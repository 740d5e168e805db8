"""Text for a person's terminal."""

import os
import sys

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
