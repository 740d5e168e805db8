"""Splitting raw text into the words that a tagger labels."""

import functools
import re
import unicodedata

from mlm.text.tokenizers.base import check_length

_WRITTEN_WITHOUT_SPACES = ("CJK ", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA")
# Over the kinds of `_kind_of`. A joiner binds the parts of an emoji.
_WORD = re.compile(r"[wmj]+|s(?:js|[mj])*")


def split_words(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends. A punctuation mark, a symbol or a CJK character stands alone.

    >>> text = "Oslo,  東京!"
    >>> [text[start:end] for start, end in split_words(text)]
    ['Oslo', ',', '東', '京', '!']
    """
    return [word.span() for word in _WORD.finditer("".join(map(_kind_of, check_length(text))))]


def join_words(words: list[str]) -> tuple[str, list[tuple[int, int]]]:
    """The words with a space between them, and where each starts and ends."""
    spans, start = [], 0
    for word in words:
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(words), spans


@functools.cache
def _kind_of(character: str) -> str:
    """A space, or else w: part of a word, s: stands alone, m: marks what precedes it, j: the joiner."""
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc" or character == "\N{ZERO WIDTH SPACE}":
        return " "
    if character == "\N{ZERO WIDTH JOINER}":
        return "j"
    name = unicodedata.name(character, "")
    if category[0] == "M" or category == "Cf" or name.startswith("EMOJI MODIFIER"):
        return "m"
    return "s" if category[0] in "PS" or name.startswith(_WRITTEN_WITHOUT_SPACES) else "w"
