"""Runs a model over any number of items, in full rows and a few compiled shapes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from mlm.models.model import ModelDef, Weights
from mlm.objectives.terms import Batch
from mlm.pipeline.buckets import SHORTEST_BUCKET, bucket
from mlm.pipeline.items import Arrangement, Item, Pool, Shape, lay_out
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh

if TYPE_CHECKING:
    from mlm.tasks.base import Task

_TOKENS_AT_ONCE = {"cpu": 2_048}  # For each device. More would leave a CPU's cache.
_ON_ACCELERATORS = 16_384
_SHORTEST_PACKED_ROW = 128
_TOKENS_A_SLOT = 8

Run = Callable[[Sequence[Item]], list[np.ndarray]]
"""Gives a head's outputs for each item: a `Runner`, or the session of an ONNX export."""


class Runner:
    def __init__(
        self, task: "Task[Any]", model_def: ModelDef, mesh: Mesh, weights: Weights | None = None
    ) -> None:
        self._task, self._mesh, self._weights = task, mesh, weights
        self._tokens = _TOKENS_AT_ONCE.get(mesh.device.platform, _ON_ACCELERATORS)

        def outputs(weights: Weights, batch: Batch) -> Array:
            return task.outputs(model_def.bind(weights), batch)

        self._outputs = jax.jit(outputs, compiler_options=compiler_options(mesh.device))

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
