"""Which tokens of a text an ELECTRA-style model takes for replaced."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax import Array

from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import ModelDef, Weights
from mlm.pipeline.items import Item, framed_row
from mlm.pipeline.packing import FRAME
from mlm.text.tokenizers import Encoding


@dataclasses.dataclass(frozen=True)
class Verdict:
    token: str  # The text's own characters, from `start` to `end`.
    start: int
    end: int
    score: float  # The probability that it was replaced.
    replaced: bool


@dataclasses.dataclass(frozen=True)
class Detection:
    text: str
    tokens: list[Verdict]


class Detector:
    """Judges each token. A text too long for the model is cut evenly."""

    def __init__(self, loaded: LoadedModel) -> None:
        loaded.warn_if_stale("replaced")
        self._tokenizer, self._length = loaded.tokenizer, loaded.known_length
        model_def = ModelDef.of(loaded.architecture, {"replaced": loaded.heads["replaced"]})
        self._weights, self._session = loaded.weights, loaded.session("replaced")

        def probabilities(weights: Weights, tokens: Array, segments: Array) -> Array:
            model = model_def.bind(weights)
            return jax.nn.sigmoid(model.logits("replaced", model.encoder(tokens, segments), segments))

        self._probabilities = jax.jit(probabilities)

    def __call__(self, texts: Iterable[str]) -> Iterator[Detection]:
        for text in texts:
            encoding = self._tokenizer.encode(text)
            verdicts = [
                Verdict(text[start:end], start, end, score, score > 0.5)
                for (start, end), score in zip(encoding.offsets, self._scores(encoding), strict=True)
            ]
            yield Detection(text, verdicts)

    def _scores(self, encoding: Encoding) -> Iterator[float]:
        special, windows = self._tokenizer.special, -(-len(encoding.ids) // (self._length - FRAME))
        for ids in np.array_split(encoding.ids, windows) if windows else []:
            tokens, segments = framed_row(ids, special, self._length)
            if self._session:
                scores = np.exp(-np.logaddexp(0, -self._session([Item(tokens[segments > 0])])[0]))
            else:
                scores = np.asarray(self._probabilities(self._weights, tokens, segments))[0]
            yield from scores[1 : len(ids) + 1, 0].tolist()
