"""Candidates for the blanks in a text."""

import dataclasses

import jax
import numpy as np
from jax import Array

from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import ModelDef, Weights
from mlm.pipeline.items import Item, bucket, framed_row
from mlm.pipeline.packing import FRAME
from mlm.tasks.predictor import softmax
from mlm.text.tokenizers import MASK, Tokenizer
from mlm.text.tokenizers.spelling import begins_word


@dataclasses.dataclass(frozen=True)
class Candidate:
    token: str
    score: float  # Its probability.
    id: int
    text: str  # The query with this one blank filled in.


class Filler:
    def __init__(self, loaded: LoadedModel, length: int) -> None:
        """`length` is the most tokens that the model is shown at once."""
        loaded.check_fills_masks()
        self._tokenizer, self._weights, self._length = loaded.tokenizer, loaded.weights, length
        self._session = loaded.session("masked_lm")
        model_def = ModelDef.of(loaded.architecture, loaded.heads)

        def probabilities(weights: Weights, tokens: Array, segments: Array, positions: Array) -> Array:
            model = model_def.bind(weights)
            return jax.nn.softmax(model.logits("masked_lm", model.at_masks(tokens, segments, positions)))

        self._probabilities = jax.jit(probabilities)

    def __call__(self, text: str, top: int = 5) -> list[list[Candidate]]:
        """The `top` candidates for each mask. In a text too long for the model, each gets a window."""
        if top < 1:
            raise UserError(f"top={top} must be 1 or more.")
        query = self._tokenizer.encode_query(text)
        blanks = [index for index, token in enumerate(query.ids) if token == self._tokenizer.special.mask]
        if not blanks:
            raise UserError(f"the text has no blank to fill; mark one with {MASK}.")
        room = self._length - FRAME
        windows: dict[int, list[int]] = {}
        for blank in blanks:
            windows.setdefault(max(0, min(blank - room // 2, len(query.ids) - room)), []).append(blank)
        answers = []
        for start, inside in windows.items():
            scores = self._scores(query.ids[start : start + room], [blank - start for blank in inside])
            for blank, row in zip(inside, scores, strict=True):
                answers.append(self._candidates(row, top, text, query.offsets[blank]))
        return answers

    def _scores(self, ids: list[int], blanks: list[int]) -> np.ndarray:
        tokens, segments = framed_row(ids, self._tokenizer.special, self._length)
        if self._session:
            (logits,) = self._session([Item(tokens[segments > 0])])
            return softmax(logits[1:][blanks])
        positions = np.pad(np.array(blanks, np.int32) + 1, (0, bucket(len(blanks)) - len(blanks)))
        return np.asarray(self._probabilities(self._weights, tokens, segments, positions[None]))[
            0, : len(blanks)
        ]

    def _candidates(self, scores: np.ndarray, top: int, text: str, span: tuple[int, int]) -> list[Candidate]:
        text_ids = np.flatnonzero(self._tokenizer.is_text)
        best = text_ids[np.argsort(-scores[text_ids], kind="stable")[:top]].tolist()
        # Some tokenizers count the spaces around a mask as part of it; they stay in the text.
        mask = text[span[0] : span[1]]
        before = text[: span[0] + len(mask) - len(mask.lstrip())]
        after = text[span[0] + len(mask.rstrip()) :]
        words = [self._tokenizer.surface(token).strip(" ") or " " for token in best]
        return [
            Candidate(word, float(scores[token]), token, joined(self._tokenizer, before, token, word) + after)
            for token, word in zip(best, words, strict=True)
        ]


def joined(tokenizer: Tokenizer, before: str, first: int, words: str) -> str:
    """`before` and then `words`, whose `first` piece either continues the last word or starts another."""
    if not tokenizer.surface(first)[:1].isspace():
        # To byte-level BPE a line break is a token, and the word after it has no leading space.
        return (before.rstrip(" " if tokenizer.kind == "bpe" else None) or before) + words
    # Punctuation and ideographs are words of their own without a space.
    fuses = (
        before
        and words
        and not begins_word(before[-1].encode(errors="replace"))
        and not begins_word(words.encode())
    )
    return before + " " * bool(fuses) + words
