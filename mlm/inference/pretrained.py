"""What `mlm.load` returns."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from mlm.hub.snapshot import Snapshot
from mlm.inference.fill import Candidate, Filler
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

    def generate(
        self, texts: Sequence[str], *, beams: int = 1, max_tokens: int = 64, length_penalty: float = 1.0
    ) -> list[str]:
        """An encoder-decoder model's answer to each of `texts`, by greedy or beam search."""
        return self._generator(texts, beams=beams, max_tokens=max_tokens, length_penalty=length_penalty)

    def evaluate(
        self, data: str | os.PathLike[str], *, length: int | None = None, **reading: str
    ) -> dict[str, float]:
        """`examples`, `tokens`, `loss` and `accuracy` on files. `reading` is as for `Corpus.find`."""
        from mlm.inference.evaluate import evaluate_masked_lm

        if length is None:
            length = self._trained_length or min(self.architecture.max_length, _EVALUATION_LENGTH)
        return evaluate_masked_lm(self.snapshot, Corpus.find(os.fspath(data), **reading), length)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Writes a directory that transformers loads, and checks it."""
        from mlm.hub.exporting import export_hf

        export_hf(self.snapshot, Path(out).expanduser())

    @property
    def _trained_length(self) -> int | None:
        return self.snapshot.history["config"]["data"]["length"] if self.snapshot.history else None

    @functools.cached_property
    def _filler(self) -> Filler:
        # A model made here knows no position beyond its rows; an imported one knows all of its own.
        known = None if self.snapshot.origin else self._trained_length
        return Filler(self.snapshot, known or self.architecture.max_length)

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self.snapshot)
