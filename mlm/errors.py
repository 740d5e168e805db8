"""The one exception that stands for a mistake the user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names the file, line or setting at fault, and the cure. The command line ends on it with status 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Ends an error message about an unknown `word` with the nearest known one, or with all of them.

    >>> suggest("bpee", ["bpe", "wordpiece"])
    'did you mean bpe?'
    """
    choices = list(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}."
