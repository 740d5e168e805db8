"""Where sentences begin among tokens, and rows that show them alone and in pairs."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlm.pipeline.packing import FRAME, PackedRows, Rows
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

_STOPS = ".!?\u0964\u061f\u06d4\u1362"  # With those of Devanagari, Arabic, Urdu and Ethiopic.
_WIDE_STOPS = "\u3002\uff01\uff1f"  # Chinese and Japanese put no space after theirs.
_CLOSERS = "\"')]\u201d\u2019\u00bb\u300d \n"
PAIRED = 1 / 3  # The chance that a sentence takes the next as its second text.


class SentenceSplitter:
    """It goes by punctuation, and by the token that follows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        surfaces = [tokenizer.surface(token) for token in range(tokenizer.size)]
        last = [surface.rstrip(_CLOSERS)[-1:] or " " for surface in surfaces]
        self._stops, self._wide_stops = np.isin(last, list(_STOPS)), np.isin(last, list(_WIDE_STOPS))
        self.may_end = self._stops | self._wide_stops
        # A stop before a digit or a small letter belongs to a number or an abbreviation.
        cased = any(surface != surface.lower() for surface in np.array(surfaces)[tokenizer.is_text])
        first = [surface.lstrip()[:1] for surface in surfaces]
        self._opens = np.array([surface[:1].isspace() for surface in surfaces]) & np.array(
            [not (letter.isdigit() or (cased and letter.islower())) for letter in first]
        )

    def starts(self, tokens: np.ndarray) -> np.ndarray:
        """Where each sentence but the first begins."""
        before, after = tokens[:-1], tokens[1:]
        return 1 + np.flatnonzero((self._stops[before] & self._opens[after]) | self._wide_stops[before])


class SentenceRows(PackedRows):
    """Packed rows, in a `share` of which each sentence or pair is a document of its own, as in most tasks.

    The further frames push some tokens out, at an end that is drawn anew each time. Rows that are taken
    without a seed, as held-out ones are, stay whole.
    """

    def __init__(self, store: TokenStore, length: int, tokenizer: Tokenizer, share: float) -> None:
        super().__init__(store, length, tokenizer.special)
        self._splitter, self._share = SentenceSplitter(tokenizer), share
        self._between = np.full(tokenizer.separators, tokenizer.special.end)

    def _row(self, index: int, seed: Sequence[int]) -> Rows:
        texts, rng = self._texts(list(self.parts(index))), np.random.default_rng([index + 1, *seed])
        if not seed or rng.random() >= self._share:
            return self._frame(texts)
        examples = [each for text in texts for each in self._examples(text, rng)]
        way, room, kept = int(rng.choice([1, -1])), self.length, []
        for example in examples[::way]:
            if room > FRAME:
                kept.append(example[::way][: room - FRAME][::way])
                room -= len(kept[-1]) + FRAME
        return self._frame(kept[::way])

    def _examples(self, text: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        sentences = iter(np.split(text, self._splitter.starts(text)))
        for first in sentences:
            second = next(sentences, None) if rng.random() < PAIRED else None
            yield first if second is None else np.concatenate([first, self._between, second])
