"""Candidates for the blanks in a text."""

import dataclasses
import re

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

# Of a model that writes out spans, as T5 does.
LONGEST_SPAN = 8
MAX_CANDIDATES = 100
MAX_TOKENS = 2_048

_BLANK = re.compile(rf"{re.escape(MASK)}|<extra_id_\d+>")
_PLACEHOLDER = "the"


@dataclasses.dataclass(frozen=True)
class Candidate:
    token: str
    score: float  # Its probability.
    id: int
    text: str  # The query with this one blank filled in.


def filler_of(loaded: LoadedModel) -> "Filler | SpanFiller":
    """What fills the blanks for this kind of model."""
    if "generate" in loaded.heads and len(loaded.tokenizer.sentinels):
        return SpanFiller(loaded)
    if "replaced" in loaded.heads and loaded.is_onnx:
        raise UserError("this export only detects replaced tokens; to fill, export with --generator.")
    return Filler(loaded.for_masks())


class Filler:
    """Ranks single tokens with a masked-LM head."""

    def __init__(self, loaded: LoadedModel) -> None:
        loaded.check_fills_masks()
        self._tokenizer, self._weights, self._length = loaded.tokenizer, loaded.weights, loaded.known_length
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
        scores = self._probabilities(self._weights, tokens, segments, positions[None])
        return np.asarray(scores)[0, : len(blanks)]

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
    fuses = all(side and not begins_word(side.encode(errors="replace")) for side in (before[-1:], words))
    return before + " " * fuses + words


class SpanFiller:
    """Takes the likeliest first tokens of a span and ends each greedily. It scores whole spans."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._tokenizer, self._weights = loaded.tokenizer, loaded.weights
        spare = loaded.architecture.vocab_size - self._tokenizer.size
        self._is_text = np.pad(self._tokenizer.is_text, (0, spare))
        self._ends = np.append(self._tokenizer.sentinels, self._tokenizer.special.end)
        model_def = ModelDef.of(loaded.architecture, loaded.heads)

        def encode(weights: Weights, tokens: Array) -> Array:
            return model_def.bind(weights).encoder(tokens[None])

        def next_token(weights: Weights, encoded: Array, written: Array, last: Array) -> Array:
            model = model_def.bind(weights)
            assert model.decoder is not None
            hidden = model.decoder(written, model.token_table, encoded.repeat(len(written), axis=0))
            return jax.nn.softmax(model.logits("generate", hidden[:, last]))

        self._encode, self._next_token = jax.jit(encode), jax.jit(next_token)

    def __call__(self, text: str, top: int = 5) -> list[list[Candidate]]:
        """The `top` candidates for each mask, given the best for those before it."""
        if not 1 <= top <= MAX_CANDIDATES:
            raise UserError(f"top={top} must be from 1 to {MAX_CANDIDATES}.")
        blanks = list(_BLANK.finditer(text))
        if not blanks:
            raise UserError(f"the text has no blank to fill; mark one with {MASK}.")
        encoded = self._encode(self._weights, self._inputs(text, blanks))
        written = [self._tokenizer.special.pad]
        answers: list[list[Candidate]] = []
        for blank, sentinel in zip(blanks, self._tokenizer.sentinels.tolist(), strict=False):
            spans = self._spans(encoded, [*written, sentinel], top)
            answers.append([])
            for ids, score in spans:
                words = self._tokenizer.decode(ids).strip()
                filled = joined(self._tokenizer, text[: blank.start()], ids[0], words) + text[blank.end() :]
                answers[-1].append(Candidate(words, score, ids[0], filled))
            written += [sentinel, *spans[0][0]]
        return answers

    def _inputs(self, text: str, blanks: list[re.Match[str]]) -> np.ndarray:
        """A word stands in for each blank while the text is split, so that its neighbours split as usual."""
        sentinels = self._tokenizer.sentinels
        plain = ""
        places: list[int] = []
        for stretch in _BLANK.split(text):
            # Spaces keep the placeholder from fusing with letters that touch it.
            plain += " " * bool(places and stretch[:1].isalnum()) + stretch
            plain += " " * plain[-1:].isalnum()
            places.append(len(plain))
            plain += _PLACEHOLDER
        encoding = self._tokenizer.encode(plain[: places.pop()])
        if len(blanks) > len(sentinels) or len(encoding.ids) > MAX_TOKENS:
            raise UserError(
                f"the text has {len(blanks):,} blanks and {len(encoding.ids):,} tokens, and this model takes "
                f"{len(sentinels)} and {MAX_TOKENS:,}; split it."
            )
        ids, (starts, ends) = np.array(encoding.ids), np.array(encoding.offsets).T
        for start, sentinel in zip(places, sentinels, strict=False):
            # The space before a blank belongs to it, even where that is a piece of its own.
            first = start - (not plain[start - 1 : start].strip())
            ids[(starts < start + len(_PLACEHOLDER)) & (ends > first)] = sentinel
        repeats = np.isin(ids, sentinels) & (np.diff(ids, prepend=-1) == 0)
        return np.append(ids[~repeats], self._tokenizer.special.end)

    def _spans(self, encoded: Array, prefix: list[int], top: int) -> list[tuple[list[int], float]]:
        room = bucket(len(prefix) + LONGEST_SPAN + 1)
        written = np.zeros((top, room), np.int32)
        written[:, : len(prefix)] = prefix
        scores, lengths, growing = np.ones(top), np.zeros(top, int), np.ones(top, bool)
        for length in range(LONGEST_SPAN + 1):
            position = len(prefix) + length
            probabilities = np.asarray(self._next_token(self._weights, encoded, written, position - 1))
            of_text, ending = probabilities * self._is_text, probabilities[:, self._ends].sum(axis=1)
            tokens = of_text.argmax(axis=1) if length else np.argsort(-of_text[0], kind="stable")[:top]
            going_on = of_text[np.arange(top), tokens]
            stops = ((ending > going_on) & (length > 0)) | (length == LONGEST_SPAN)
            scores *= np.where(growing, np.where(stops, ending, going_on), 1)
            growing &= ~stops
            if not growing.any():
                break
            written[:, position] = tokens
            lengths += growing
        spans = [row[len(prefix) :][:length].tolist() for row, length in zip(written, lengths, strict=True)]
        return sorted(zip(spans, scores.tolist(), strict=True), key=lambda span: -span[1])
