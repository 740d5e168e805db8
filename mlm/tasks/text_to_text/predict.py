"""The text that an encoder-decoder writes for an input."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from mlm.tasks.predictor import Predictor, with_progress
from mlm.text.readers.examples import Labelled


@dataclasses.dataclass(frozen=True)
class Written:
    text: str
    score: float  # Its probability.


class Rewriter(Predictor[Labelled, Written]):
    generate: Callable[[list[list[int]]], list[list[int]]] | None = None
    """Without it, as in training, a target is matched if each of its tokens is the top guess in turn."""

    def predict_chunk(self, examples: Sequence[Labelled]) -> Iterable[Written]:
        assert self.generate is not None
        items = [item for (item,) in self.task.encode(examples)]
        written = self.generate([item.tokens.tolist() for item in items])
        scored = [item._replace(target=np.array(ids)) for item, ids in zip(items, written, strict=True)]
        for ids, (loss, _, _) in zip(written, self.runner(scored), strict=True):
            yield Written(self.task.tokenizer.decode(ids), float(np.exp(-loss)))

    def measure(self, examples: Sequence[Labelled]) -> dict[str, float]:
        sums, matches = [], []
        for some in with_progress(examples):
            items = [item for (item,) in self.task.encode(some)]
            sums += (outputs := self.runner(items))
            if self.generate is None:
                matches += [right == tokens for _, tokens, right in outputs]
                continue
            written = map(self.task.tokenizer.decode, self.generate([item.tokens.tolist() for item in items]))
            matches += [
                text.split() == str(each.label).split() for text, each in zip(written, some, strict=True)
            ]
        loss, tokens, right = np.array(sums, np.float64).sum(axis=0).tolist()
        return {"loss": loss / tokens, "exact_match": float(np.mean(matches)), "accuracy": right / tokens}

    def score(self, metrics: Mapping[str, float]) -> float:
        """Long targets are never matched exactly, so the loss decides."""
        return -metrics["loss"]
