"""The one exception that stands for a mistake the user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names the file, line or setting at fault, and the cure. The command line ends on it with status 2."""


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Ends an error message about an unknown `word` with the nearest known one, or with all of them.

    Where they are too many to list, `otherwise` stands in.

    >>> suggest("bpee", ["bpe", "wordpiece"])
    'did you mean bpe?'
    """
    choices = list(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    if nearest:
        return f"did you mean {nearest[0]}?"
    return otherwise if otherwise and len(choices) > 8 else f"choose from {', '.join(choices)}."


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names from a user's file, fit for a message."""
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", ..." if len(names) > most else "")


def some(names: Iterable[str], shown: int = 4, separator: str = ", ") -> str:
    """The first few of `names`, and how many more there are."""
    names = list(names)
    return separator.join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


class Stopped(KeyboardInterrupt):
    """A run was asked to stop by `signal`, and has saved its work."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal
