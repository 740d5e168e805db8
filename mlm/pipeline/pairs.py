"""Sentence pairs for BERT's next-sentence prediction (Devlin et al. 2019, section 3.1)."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from mlm.console import log
from mlm.errors import UserError
from mlm.pipeline.packing import PackedRows, Part, Rows
from mlm.pipeline.sentences import SentenceSplitter
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

NO_PAIR, FOLLOWS, RANDOM = -1, 0, 1  # The last two are BERT's labels.

_TRIES = 20
_ROWS_TO_CHECK = 200


class PairedRows(PackedRows):
    """Packed rows whose longest document is cut at a sentence's end, into `[CLS] A [SEP] B [SEP]`.

    Half the time B gives way to as many tokens from a sentence's start in another document. Rows also have
    `types` [B, L], and for the pair its position `pair_at` and its `pair_label`, both [B].
    """

    spare = 1

    def __init__(self, store: TokenStore, length: int, tokenizer: Tokenizer) -> None:
        super().__init__(store, length, tokenizer.special)
        self._splitter = SentenceSplitter(tokenizer)
        self._only: np.ndarray | None = None
        self._never: frozenset[int] = frozenset()

    def split(self, held_out: np.ndarray) -> tuple[Self, Self]:
        training, measuring = copy.copy(self), copy.copy(self)
        training._never, measuring._only = frozenset(held_out.tolist()), held_out
        return training, measuring

    def check(self, source: str) -> None:
        """Refuses text that gives hardly any pairs, and warns if most rows have none."""
        count = min(len(self), _ROWS_TO_CHECK)
        paired = (self.take(np.arange(count) * len(self) // count)["pair_label"] != NO_PAIR).mean()
        if paired >= 0.5:
            return
        documents = self._documents
        sentences = max(documents, int(self.store.counts[self._splitter.may_end].sum()))
        facts = (
            f"next-sentence prediction needs several documents of several sentences, but {source} has "
            f"{documents:,} document{'s' * (documents != 1)} and about {sentences:,} sentences, and "
            f"{paired:.0%} of its rows give a pair. Check data.documents, or set loss.next_sentence=0."
        )
        if paired < 0.1:
            raise UserError(facts)
        log.warning(facts)

    def _row(self, index: int, seed: Sequence[int]) -> Rows:
        rng = np.random.default_rng([index + 1, *seed])
        parts = list(self.parts(index))
        texts = self._texts(parts)
        label, at, types = NO_PAIR, 0, np.zeros(self.length, np.int32)
        longest = int(np.argmax([0, *map(len, texts)])) - 1
        if parts and (pair := self._pair(parts[longest], rng)):
            first, second, label = pair
            texts[longest] = np.concatenate([first, [self.special.end], second])
            at = sum(len(text) + 2 for text in texts[:longest])
            types[at + len(first) + 2 : at + len(texts[longest]) + 2] = 1
        of_pair = {"pair_at": np.array(at, np.int32), "pair_label": np.array(label, np.int32)}
        return self._frame(texts) | {"types": types} | of_pair

    def _pair(self, part: Part, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int] | None:
        starts, stop = self._sentence_starts(part.start, part.stop), part.stop
        if not len(starts):
            return None
        if stop == self._offsets[part.document + 1]:
            # Its last sentence is broken off, or only true continuations would come to an end.
            stop = int(rng.integers(starts[-1], stop)) + 1
        cut = int(rng.choice(starts))
        # It is drawn under either label, and both are cut to its length, so that length is no clue.
        other = self._stranger(part.document, stop - cut, rng)
        if not len(other):
            return None
        if len(other) < stop - cut:  # It ran into the end of its own document, which would show as well.
            other = other[: rng.integers(len(other) // 2, len(other)) + 1]
        label = int(rng.integers(2))
        second = other if label == RANDOM else self._tokens[cut : cut + len(other)]
        return self._tokens[part.start : cut], second, label

    def _sentence_starts(self, start: int, stop: int) -> np.ndarray:
        """Where sentences begin in the store, after `start` and before `stop`."""
        return start + self._splitter.starts(self._tokens[start:stop])

    def _stranger(self, document: int, wanted: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `wanted` tokens from the start of a sentence in another document."""
        best = self._tokens[:0]
        for _ in range(_TRIES):
            row = int(rng.integers(len(self)) if self._only is None else rng.choice(self._only))
            part = next((part for part in self.parts(row) if part.document != document), None)
            if part is None or row in self._never or not len(starts := self._sentence_starts(*part[1:])):
                continue
            start = int(rng.choice(starts))
            reaches_on = row + 1 not in self._never and (self._only is None or row + 1 in self._only)
            document_end = int(self._offsets[part.document + 1])
            stop = min(start + wanted, document_end, document_end if reaches_on else part.stop)
            if stop - start > len(best):
                best = self._tokens[start:stop]
            if len(best) == wanted:
                break
        return best
