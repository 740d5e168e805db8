"""Labels and numbers for texts and pairs."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from mlm.tasks.classify.metrics import (
    calibration_error,
    classification,
    correlation,
    multi_label,
    positive_class,
)
from mlm.tasks.predictor import Predictor, Review, activate, softmax, with_progress
from mlm.text.readers.examples import Labelled

if TYPE_CHECKING:
    from mlm.tasks.classify.objective import Classifying

MISTAKES = 10


@dataclasses.dataclass(frozen=True)
class Choice:
    label: str
    score: float  # Its probability.
    scores: dict[str, float]  # That of every label.


@dataclasses.dataclass(frozen=True)
class Choices:
    labels: list[str]  # Those that are more likely than not, likeliest first.
    scores: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Rating:
    score: float


@dataclasses.dataclass(frozen=True)
class Mistake:
    texts: tuple[str, ...]
    label: str
    prediction: str
    confidence: float
    place: str  # Its file and line.


class Classifier(Predictor[Labelled, Choice | Choices | Rating]):
    task: "Classifying"

    @property
    def judged_by(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("f1",) if self.task.labels.kind == "multiple" else ("accuracy", "spearman")

    def predict_chunk(self, examples: Sequence[Labelled]) -> Iterable[Choice | Choices | Rating]:
        logits, labels = self._logits(examples), self.task.labels
        activation = self.task.spec.score_activation
        if labels.kind == "number":
            return map(Rating, activate(logits[:, 0], activation).tolist())
        if labels.kind == "multiple":
            chances = np.exp(-np.logaddexp(0, -logits))
            return (_likely(dict(zip(labels.names, row, strict=True))) for row in chances.tolist())
        scores = activate(logits, activation) if activation else softmax(logits)
        return (_likeliest(dict(zip(labels.names, row, strict=True))) for row in scores.tolist())

    def measure(self, examples: Sequence[Labelled]) -> dict[str, float]:
        return self.review(examples).metrics

    def review(self, examples: Sequence[Labelled]) -> Review:
        labels, details = self.task.labels, {}
        gold = labels.encode(examples, self.task.reading)
        logits = np.concatenate(
            [self._logits(list(map(self.example, some))) for some in with_progress(examples)]
        )
        if labels.kind == "number":
            logits = activate(logits, self.task.spec.score_activation)
            metrics = correlation(gold, logits[:, 0])
        elif labels.kind == "multiple":
            metrics = multi_label(gold > 0.5, logits > 0, labels.names)
        else:
            if len(labels.names) == 2:
                labels.say(f"f1 is that of the class {labels.names[positive_class(labels.names)]!r}.")
            likeliest = gold.argmax(axis=1) if gold.ndim > 1 else gold
            guesses = logits.argmax(axis=1)
            metrics = classification(likeliest, guesses, labels.names)
            if np.isfinite(logits).all():
                confidences = softmax(logits).max(axis=1)
                metrics["calibration_error"] = calibration_error(confidences, guesses == likeliest)
                details = _errors(examples, likeliest, guesses, confidences, labels.names)
        return Review({"loss": float(np.mean(np.asarray(self._losses(logits, gold))))} | metrics, **details)

    @functools.cached_property
    def _losses(self) -> Any:
        return jax.jit(self.task.losses)

    def _logits(self, examples: Sequence[Labelled]) -> np.ndarray:
        return np.stack([logits for (logits,) in self.run(self.task.encode(examples))])


def _errors(
    examples: Sequence[Labelled],
    gold: np.ndarray,
    guesses: np.ndarray,
    sure: np.ndarray,
    names: Sequence[str],
) -> dict[str, Any]:
    confusion: dict[str, dict[str, int]] = {}
    for (label, guess), count in sorted(collections.Counter(zip(gold, guesses, strict=True)).items()):
        confusion.setdefault(names[label], {})[names[guess]] = count
    wrong = np.flatnonzero(gold != guesses)
    mistakes = [
        Mistake(examples[n].texts, names[gold[n]], names[guesses[n]], float(sure[n]), examples[n].place)
        for n in wrong[np.argsort(-sure[wrong], kind="stable")[:MISTAKES]]
    ]
    return {"confusion": confusion, "mistakes": mistakes}


def _likeliest(scores: dict[str, float]) -> Choice:
    label = max(scores, key=scores.__getitem__)
    return Choice(label, scores[label], scores)


def _likely(scores: dict[str, float]) -> Choices:
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return Choices([label for label in ranked if scores[label] > 0.5], scores)
