"""What it takes to use a fine-tuned model: to predict, and to measure."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import jax
import numpy as np
from jax import Array

from mlm.console import Progress
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import ModelDef, Weights
from mlm.objectives.terms import Batch
from mlm.pipeline.items import SHORTEST_BUCKET, Arrangement, Item, Pool, Shape, bucket, lay_out
from mlm.runtime.choices import choose_compute, compiler_options
from mlm.runtime.mesh import Mesh
from mlm.text.readers.examples import Labelled

if TYPE_CHECKING:
    from mlm.tasks.base import Task

Example = TypeVar("Example")
Prediction = TypeVar("Prediction")

CHUNK = 1_024
"""Examples that are packed together. More would fill rows no better, and hold results back for longer."""
CHUNK_CHARACTERS = 20_000_000

_TOKENS_AT_ONCE = {"cpu": 2_048}  # For each device. More would leave a CPU's cache.
_ON_ACCELERATORS = 16_384
_SHORTEST_PACKED_ROW = 128
_TOKENS_A_SLOT = 8

Run = Callable[[Sequence[Item]], list[np.ndarray]]
"""Gives a head's outputs for each item: a `Runner`, or the session of an ONNX export."""


@dataclasses.dataclass(frozen=True)
class Review:
    """How a model does on some examples. Only a classifier of single labels has more than `metrics`."""

    metrics: dict[str, float]
    confusion: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By the true label and then the predicted one, the counts that are not 0."""
    mistakes: list[Any] = dataclasses.field(default_factory=list)
    """The surest, each with its `texts`, `label`, `prediction`, `confidence` and `place`."""


class Runner:
    """Runs a model over any number of items, in full rows and a few compiled shapes."""

    def __init__(
        self, task: "Task[Any]", model_def: ModelDef, mesh: Mesh, weights: Weights | None = None
    ) -> None:
        self._task, self._mesh, self._weights, self.compute = task, mesh, weights, model_def.compute
        self._tokens = _TOKENS_AT_ONCE.get(mesh.device.platform, _ON_ACCELERATORS)

        def outputs(weights: Weights, batch: Batch) -> Array:
            return task.outputs(model_def.bind(weights), batch)

        self._outputs = jax.jit(outputs, compiler_options=compiler_options(mesh.device))

    @classmethod
    def of(cls, task: "Task[Any]", loaded: LoadedModel, precision: str) -> Self:
        """With a loaded model's weights, on this host's devices."""
        arch, mesh = loaded.architecture, Mesh(jax.local_devices())
        # Attention dropout would rule some kernels out.
        without_dropout = dataclasses.replace(arch, attention_dropout=0.0)
        attention = "plain" if precision == "float32" else "auto"
        compute = choose_compute(without_dropout, task.framer.length, mesh.device, precision, attention)
        model_def = ModelDef.of(arch, {task.head: task.spec}, compute)
        weights = mesh.replicate({key: loaded.weights[key] for key in model_def.shapes})
        return cls(task, model_def, mesh, weights)

    @contextlib.contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Lends it weights that are still being trained."""
        self._weights = weights
        try:
            yield
        finally:
            self._weights = None

    def __call__(self, items: Sequence[Item]) -> list[np.ndarray]:
        """The task's outputs for each of `items`, in their order."""
        results: list[Any] = [None] * len(items)
        for arrangement, rows, outputs in self._run(items):
            for row, numbers in enumerate(arrangement):
                for slot, number in enumerate(numbers):
                    first = rows["first"][row, slot]
                    own = slice(first, first + len(items[number].tokens)) if self._task.per_token else slot
                    results[number] = outputs[row, own]
        return results

    def _run(self, items: Sequence[Item]) -> Iterator[tuple[Arrangement, Any, np.ndarray]]:
        """Each batch is dispatched before the one before it is read."""
        unread = []
        with self._mesh.active():
            for arrangement, shape in self._arrange(items):
                rows = lay_out(items, arrangement, shape, self._task.tokenizer.special.pad)
                unread.append((arrangement, rows, self._outputs(self._weights, self._mesh.split(rows))))
                while len(unread) > 1:
                    yield *unread[0][:2], self._mesh.fetch(unread.pop(0)[2])
            yield from ((*batch[:2], self._mesh.fetch(batch[2])) for batch in unread)

    def _arrange(self, items: Sequence[Item]) -> Iterator[tuple[Arrangement, Shape]]:
        sizes, limit = [len(item.tokens) for item in items], self._task.framer.length
        pool, is_one = Pool(sizes), len(items) == 1
        longest_target = max(0 if item.target is None else bucket(len(item.target), 8) for item in items)
        while pool.longest:
            length = min(bucket(pool.longest, SHORTEST_BUCKET if is_one else _SHORTEST_PACKED_ROW), limit)
            rows = self._mesh.size * (1 if is_one else max(1, self._tokens // length))
            slots = 1 if is_one else -(-length // _TOKENS_A_SLOT)
            if longest_target:  # Each of its tokens has logits, so a row must not gather too many.
                slots = min(slots, max(1, length // longest_target))
            arrangement = [list(pool.take_row(length, slots)) for _ in range(rows)]
            yield arrangement, Shape(rows, length, slots, slots * longest_target)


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


class Predictor(Generic[Example, Prediction]):
    """Runs a task's model on inputs. By itself it serves a task that has `predict` and `metrics`."""

    judged_by: ClassVar[tuple[str, ...]] = ()
    """The first of these metrics that applies chooses the best checkpoint; without any, the first of all."""

    def __init__(self, task: "Task[Any]", runner: Run) -> None:
        self.task, self.runner = task, runner

    def example(self, given: Any) -> Any:
        """An example without its label, from an input as Python callers may give it, such as a string."""
        if hasattr(given, "label"):
            return given._replace(label=None)
        if (pair := self.task.spec.pair) is None:
            return Labelled(as_texts(given, (1, 2), "a text or a pair of texts"))
        return Labelled(as_texts(given, (1 + pair,), "a pair of texts" if pair else "one text"))

    def predict_chunk(self, examples: Sequence[Example]) -> Iterable[Prediction]:
        """One prediction for each of `examples`."""
        outputs = self.run(self.task.encode(examples))
        return [self.task.predict(example, *own) for example, own in zip(examples, outputs, strict=True)]

    def measure(self, examples: Sequence[Example]) -> dict[str, float]:
        """The task's metrics on labelled examples."""
        found = (self.predict_chunk(list(map(self.example, some))) for some in with_progress(examples))
        metrics = self.task.metrics(examples, [each for some in found for each in some])
        return {name: float(value) for name, value in metrics.items()}

    def review(self, examples: Sequence[Example]) -> Review:
        """The metrics, with any further account of the errors."""
        return Review(self.measure(examples))

    def predict(self, inputs: Iterable[Any], chunk: int = CHUNK) -> Iterator[Prediction]:
        """One prediction for each input, in order. Only a `chunk` of them is in memory at a time."""
        for examples in chunks(map(self.example, inputs), chunk):
            yield from self.predict_chunk(examples)
        self.task.report()

    def score(self, metrics: Mapping[str, float]) -> float:
        """One number that is higher for a better model."""
        return next((metrics[name] for name in self.judged_by or metrics if name in metrics), 0.0)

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
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=-1, keepdims=True)


def activate(logits: np.ndarray, activation: str) -> np.ndarray:
    """Applies a head's `score_activation`. In float32, large logits would all tie at 1."""
    logits = logits.astype(np.float64)
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    return np.tanh(logits) if activation == "tanh" else logits
