"""What `mlm.load` returns."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from mlm.errors import UserError
from mlm.files import user_path
from mlm.hub.snapshot import Snapshot
from mlm.inference.detect import Detection, Detector
from mlm.inference.fill import Candidate, Filler
from mlm.inference.fill_spans import SpanFiller
from mlm.inference.generate import Generator
from mlm.models.model import Blueprint, Model
from mlm.text.corpus import Corpus

_EVALUATION_LENGTH = 512


class Pretrained:
    """A model with its tokenizer."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.tokenizer, self.architecture = snapshot.tokenizer, snapshot.architecture
        self.metrics: dict[str, float] = snapshot.history.get("metrics", {})
        """The line of `metrics.jsonl` for this checkpoint; empty for an imported model."""

    @functools.cached_property
    def model(self) -> Model:
        """The Flax NNX module, in float32: `model.encoder(tokens)` gives the hidden states."""
        return Blueprint.of(self.architecture, self.snapshot.heads).bind(self.snapshot.weights)

    def fill(self, text: str, top: int = 5) -> list[list[Candidate]]:
        """For each `[MASK]` in `text`, the `top` candidates, likeliest first."""
        return self._filler(text, top)

    def predict(self, texts: Iterable[str]) -> Iterator[Detection]:
        """For each text, in order, how likely an ELECTRA-style model holds each token to be replaced."""
        if isinstance(texts, str):
            raise UserError("predict takes a list of strings; put a single text in brackets.")
        return self._detector(texts)

    @functools.cached_property
    def generator_model(self) -> "Pretrained":
        """The small masked language model that an ELECTRA-style model was trained with."""
        return Pretrained(self.snapshot.generator())

    def generate(
        self, texts: Sequence[str], *, beams: int = 1, max_tokens: int = 64, length_penalty: float = 1.0
    ) -> list[str]:
        """An encoder-decoder model's answer to each of `texts`, by greedy or beam search."""
        return self._writer(texts, beams=beams, max_tokens=max_tokens, length_penalty=length_penalty)

    def evaluate(
        self, data: str | os.PathLike[str], *, length: int | None = None, **reading: str
    ) -> dict[str, float]:
        """`examples`, `tokens`, `loss` and the objective's other figures on files.

        `reading` is as for `Corpus.find`.
        """
        from mlm.inference.evaluate import evaluate

        if length is None:
            run = self.snapshot.last_run
            length = run.length if run else min(self.architecture.max_length, _EVALUATION_LENGTH)
        return evaluate(self.snapshot, Corpus.find(os.fspath(data), **reading), length)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Writes a directory that transformers loads, and checks it."""
        from mlm.hub.exporting import export_hf

        export_hf(self.snapshot, user_path(out))

    @property
    def _known_length(self) -> int:
        run, limit = self.snapshot.last_run, self.architecture.max_length
        return min(run.known_length, limit) if run else limit

    @functools.cached_property
    def _filler(self) -> Filler | SpanFiller:
        if "generate" in self.snapshot.heads and len(self.tokenizer.sentinels):
            return SpanFiller(self.snapshot)
        return Filler(self.snapshot.for_masks(), self._known_length)

    @functools.cached_property
    def _detector(self) -> Detector:
        return Detector(self.snapshot, self._known_length)

    @functools.cached_property
    def _writer(self) -> Generator:
        return Generator(self.snapshot)
