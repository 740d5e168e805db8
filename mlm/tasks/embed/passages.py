"""Cuts documents into overlapping passages, so that all of a long one is embedded."""

import re
from collections.abc import Sequence

import numpy as np

from mlm.text.tokenizers import Tokenizer

OVERLAP = 0.25
_CHARACTERS_AT_ONCE = 200_000  # The tokenizer needs over 100 bytes for each.
_LONGEST_WORD = 8  # Tokens. Beyond them, as in scripts without spaces, a passage ends anywhere.


def token_offsets(tokenizer: Tokenizer, texts: Sequence[str]) -> list[np.ndarray]:
    """For each text of any length, where its tokens start and end: [tokens, 2]."""
    starts = [range(0, len(text), _CHARACTERS_AT_ONCE) for text in texts]
    if len(texts) > 1 and sum(map(len, texts)) > 5 * _CHARACTERS_AT_ONCE:
        half = len(texts) // 2
        return token_offsets(tokenizer, texts[:half]) + token_offsets(tokenizer, texts[half:])
    parts = (
        text[at : at + _CHARACTERS_AT_ONCE] for text, own in zip(texts, starts, strict=True) for at in own
    )
    # One text may have hundreds of parts, which must not be encoded together.
    encoded = map(tokenizer.encode, parts) if len(texts) == 1 else iter(tokenizer.encode_all(list(parts)))
    return [np.vstack([_pairs([]), *(at + _pairs(next(encoded).offsets) for at in own)]) for own in starts]


def word_offsets(text: str) -> np.ndarray:
    """As `token_offsets`, where there is no tokenizer."""
    return _pairs([word.span() for word in re.finditer(r"\S{1,20}", text)])


def passage_spans(offsets: np.ndarray, characters: int, room: int) -> np.ndarray:
    """Where passages of at most `room` tokens start and end, [passages, 2]. They leave no character out.

    >>> passage_spans(word_offsets("a b c d e f g"), 13, room=4).tolist()
    [[0, 7], [6, 13]]
    """
    reach, overlap = min(_LONGEST_WORD, room // 4), int(OVERLAP * room)

    def word_start(token: int) -> int:
        earlier = range(token, max(token - reach, 0), -1)
        return next((each for each in earlier if offsets[each, 0] > offsets[each - 1, 1]), token)

    spans, first, start = [], 0, 0
    while len(offsets) - first > room:
        stop = word_start(first + room)
        first = word_start(stop - overlap)
        spans.append((start, max(offsets[stop - 1, 1], offsets[first, 0])))
        start = offsets[first, 0]
    return _pairs([*spans, (start, characters)])


def _pairs(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int32).reshape(-1, 2)
