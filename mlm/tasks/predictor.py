"""What it takes to use a fine-tuned model: to predict, and to measure."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from mlm.console import Progress
from mlm.errors import UserError
from mlm.pipeline.items import Item
from mlm.tasks.base import Task
from mlm.tasks.runner import Run

Example = TypeVar("Example")
Prediction = TypeVar("Prediction")

CHUNK = 1_024
"""Examples that are packed together. More would fill rows no better, and hold results back for longer."""
CHUNK_CHARACTERS = 20_000_000


def chunks(examples: Iterable[Example], size: int = CHUNK) -> Iterator[list[Example]]:
    """Lists of `size` examples, or of fewer where their texts are so long that memory would grow."""
    chunk, characters = [], 0
    for example in examples:
        chunk.append(example)
        if len(chunk) == size or (characters := characters + _characters(example)) >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _characters(example: object) -> int:
    if isinstance(example, tuple):
        return sum(map(_characters, example))
    return len(example) if isinstance(example, str) else 0


class Predictor(abc.ABC, Generic[Example, Prediction]):
    judged_by: ClassVar[tuple[str, ...]]
    """The first of these figures that applies chooses the best checkpoint."""

    def __init__(self, task: Task[Any], runner: Run) -> None:
        self.task, self.runner = task, runner

    @abc.abstractmethod
    def example(self, given: Any) -> Example:
        """An input as Python callers may give it, such as a plain string."""

    @abc.abstractmethod
    def predict_chunk(self, examples: Sequence[Example]) -> Iterable[Prediction]: ...

    @abc.abstractmethod
    def measure(self, examples: Sequence[Example]) -> dict[str, float]:
        """The task's figures on labelled examples."""

    def predict(self, inputs: Iterable[Any], chunk: int = CHUNK) -> Iterator[Prediction]:
        """One prediction for each input, in order. Only a `chunk` of them is in memory at a time."""
        for examples in chunks(map(self.example, inputs), chunk):
            yield from self.predict_chunk(examples)
        self.task.report()

    def score(self, metrics: Mapping[str, float]) -> float:
        """One figure that is higher for a better model."""
        return next((metrics[name] for name in self.judged_by if name in metrics), 0.0)

    def run(self, items: Sequence[Sequence[Item]]) -> list[list[np.ndarray]]:
        """The outputs for each example's items."""
        outputs = iter(self.runner([item for each in items for item in each]))
        return [[next(outputs) for _ in each] for each in items]


def with_progress(examples: Sequence[Example], label: str = "Evaluating") -> Iterator[list[Example]]:
    with Progress(label, len(examples), unit="examples") as progress:
        done = 0
        for chunk in chunks(examples):
            yield chunk
            progress.update(done := done + len(chunk))


def as_texts(given: Any, counts: tuple[int, ...], wanted: str) -> tuple[str, ...]:
    texts = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, list | tuple) else ()
    if len(texts) not in counts or not all(isinstance(text, str) for text in texts):
        raise UserError(f"each input for this model is {wanted}, not {given!r:.80}.")
    return texts


def softmax(logits: np.ndarray) -> np.ndarray:
    chances = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return chances / chances.sum(axis=-1, keepdims=True)


def activate(logits: np.ndarray, activation: str) -> np.ndarray:
    """Applies a head's `score_activation`. In float32, large logits would all tie at 1."""
    logits = logits.astype(np.float64)
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    return np.tanh(logits) if activation == "tanh" else logits
