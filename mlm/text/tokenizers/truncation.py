"""The first tokens of a text, without tokenizing the rest."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from mlm.text.tokenizers.base import in_batches
from mlm.text.tokenizers.pipeline import Tokenizer, valid_unicode

LONGEST_WORD = 100_000
"""A unigram model weighs a whole word at once, so text is cut inside one only past this many characters."""

# What follows a cut can change the tokens just before it: the 100 letters of a WordPiece word, or a phrase.
_MARGIN = 128
_CHARACTERS_A_TOKEN = 8  # Prose has 4 or 5, so one attempt is nearly always enough.
_WORD_END = re.compile("[^ ](?= )")


def leading_ids(tokenizer: Tokenizer, texts: Iterable[str], limit: int) -> Iterator[np.ndarray]:
    """The first `limit` ids of each text, in memory that does not depend on how long it is."""
    wanted = limit + _MARGIN
    starts = ((text[: _word_end(text, _CHARACTERS_A_TOKEN * wanted)], text) for text in texts)
    for batch in in_batches(starts, lambda pair: len(pair[0])):
        tokens, lengths = tokenizer.encode_batch([valid_unicode(start) for start, _ in batch])
        edges = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        for (start, text), (first, after) in zip(batch, edges, strict=True):
            is_enough = after - first >= wanted or len(start) == len(text)
            ids = tokens[first:after] if is_enough else _read_on(tokenizer, text, len(start), wanted)
            yield ids[:limit].copy()  # A view would keep the whole batch alive.


def _word_end(text: str, position: int) -> int:
    if position >= len(text):
        return len(text)
    found = _WORD_END.search(text, position, position + LONGEST_WORD)
    return found.end() if found else min(position + LONGEST_WORD, len(text))


def _read_on(tokenizer: Tokenizer, text: str, done: int, wanted: int) -> np.ndarray:
    """For a text whose first `done` characters give too few tokens."""
    start = valid_unicode(text[:done])
    while True:
        end = _word_end(text, done + max(len(start), min(done, LONGEST_WORD)))
        start, done = _shortened(tokenizer, start + valid_unicode(text[done:end])), end
        ids, _ = tokenizer.encode_batch([start])
        if len(ids) >= wanted or done == len(text):
            return ids


def _shortened(tokenizer: Tokenizer, text: str) -> str:
    """The same tokens, less the middle of long stretches that give one or none: spaces, or unknown text."""
    encoding = tokenizer.encode(text + "a")  # The letter shows whether what follows would join the last word.
    edges = sorted({0, len(text), *itertools.chain.from_iterable(encoding.offsets)})
    stretches = (text[start:end] for start, end in itertools.pairwise(edges))
    short = "".join(s[:_MARGIN] + s[-_MARGIN:] if len(s) > 2 * _MARGIN else s for s in stretches)
    return short if short == text or tokenizer.encode(short + "a").ids == encoding.ids else text
