"""An estimate of what one device must hold during an update, and so of the rows that it can take at a time.

It serves for a device that is only named, and as the first guess for `footprint`, which asks the compiler.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.compute import Compute
from mlm.models.model import ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch, row_keys
from mlm.optim.optimizer import make_optimizer
from mlm.pipeline.packing import Rows
from mlm.runtime.liveness import peak_bytes
from mlm.runtime.mesh import Mesh
from mlm.training.step import trained_weights

HEADROOM = 0.15  # Of a device's memory, for the estimate's error.
CPU_ACTIVATION_BYTES = 2 << 30  # A CPU has no limit to read, and gains nothing from more at a time.
_SURELY_FITS = 1 << 27  # Weights times tokens. A token's activations are fewer than the weights.


class Memory(NamedTuple):
    """In bytes, on one device."""

    weights: int
    optimizer: int
    gradients: int
    activations: int  # All else at the fullest moment, such as narrowed and gathered copies of weights.


@dataclasses.dataclass(eq=False)
class MemoryModel:
    """Traces one device's part of the backward pass, so it follows any objective, kernel and setting."""

    objective: Objective
    architecture: Architecture
    heads: Mapping[str, HeadSpec]
    compute: Compute
    mesh: Mesh
    _known: dict[Any, Memory] = dataclasses.field(default_factory=dict, init=False)

    def max_rows(self, sample: Rows, choices: Sequence[int]) -> int:
        """The largest of the ascending `choices` that should fit; the last is a device's whole batch."""
        if self.is_small(sample, rows := choices[-1]):
            return rows
        while rows > choices[0]:
            memory = self.estimate(sample, rows, rows < choices[-1])
            if (room := self.room(memory)) >= memory.activations:
                break
            rows = max([choices[0], *(n for n in choices if n * memory.activations <= rows * room)])
        return rows

    def is_small(self, sample: Rows, rows: int) -> bool:
        """Whether so many `rows` fit any device, so that nothing need be traced."""
        shapes = [*self._shapes.values(), *(x.shape for x in self.objective.frozen.values())]
        return rows * sample["tokens"].shape[1] * sum(map(math.prod, shapes)) < _SURELY_FITS

    def estimate(self, sample: Rows, rows: int, accumulates: bool) -> Memory:
        """For so many `rows` like `sample` at a time, whose gradients may be added to those of others."""
        batch = resized(sample, rows)
        if (key := (*batch.items(), accumulates)) not in self._known:
            self._known[key] = self._estimate(batch, accumulates)
        return self._known[key]

    def _estimate(self, batch: Mapping[str, Any], accumulates: bool) -> Memory:
        config = self.objective.config
        weights = _abstract(self._shapes)
        trained = trained_weights(weights, self.objective)
        moments = jax.eval_shape(make_optimizer(config, self.architecture.layers, 1.0).init, trained)
        gradients = self._stored(trained)
        jaxpr = self._backward_pass(batch)
        peak = peak_bytes(jaxpr, result_share=1 / self.mesh.layout.shards)
        # The peak has this pass's gradients, but not a running sum of them.
        rest = peak if accumulates else max(0, peak - gradients)
        if config.optimizer.kind == "adafactor":  # It measures its updates before it applies them.
            rest = max(rest, gradients)
        if config.optimizer.kind == "muon":  # Each iteration makes a stack of matrices from the one before.
            rest = max(rest, 2 * self._stored(moments.momentum))
        held = self._stored(weights) + self._stored(self.objective.frozen)
        return Memory(held, self._stored(moments), gradients, rest + self._gathered())

    def _gathered(self) -> int:
        """Sharded weights that are held whole. A layer's are not if it narrows them or gathers them again."""
        layout = self.mesh.layout
        keeps_layers = self.compute.dtype == jnp.float32 and not self.compute.remat
        held = [shape for name, shape in self._shapes.items() if keeps_layers or ".blocks." not in name]
        return 4 * sum(map(math.prod, held)) // layout.tensor if layout.shards > 1 else 0

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return ModelDef.of(self.architecture, self.heads, self.compute).shapes

    def room(self, memory: Memory) -> float:
        """The bytes that activations may be expected to take."""
        if not (limit := self.mesh.memory_limit):
            return CPU_ACTIVATION_BYTES
        return (1 - HEADROOM) * limit - (sum(memory) - memory.activations)

    def _stored(self, tree: Any) -> int:
        return sum(
            x.dtype.itemsize * self.mesh.layout.share(getattr(path[-1], "key", ""), x.shape)
            for path, x in jax.tree.leaves_with_path(tree)
        )

    def _backward_pass(self, batch: Mapping[str, Any]) -> Any:
        objective, arch, ways = self.objective, self.architecture, self.mesh.layout.tensor
        # A device has its part of each layer, and of the vocabulary unless a teacher's must match it.
        pieces = arch.vocab_size if objective.frozen else -(-arch.vocab_size // ways)
        ways = 1 if arch.has_custom_block else ways  # Tensor parallelism may leave any of that whole.
        own_part = dataclasses.replace(
            arch, heads=arch.heads // ways, ffn_width=arch.ffn_width // ways, vocab_size=pieces
        )
        heads = {
            name: dataclasses.replace(head, outputs=pieces) if head.outputs == arch.vocab_size else head
            for name, head in self.heads.items()
        }
        model_def = ModelDef.of(own_part, heads, self.compute)

        def loss(trained: Weights, weights: Weights, frozen: Weights, rows: Batch) -> Array:
            corruption_keys, dropout_keys = row_keys(0, 0, jnp.arange(len(rows["tokens"])))
            corrupted = objective.corrupt_batch(corruption_keys, rows, 0.0)
            model = model_def.bind(weights | trained)
            terms = objective.holding(frozen).terms(model, corrupted, dropout_keys)
            return jnp.asarray(sum(terms[name].total for name in objective.loss_weights))

        weights = _abstract(model_def.stacked_shapes)
        trained = trained_weights(weights, objective)
        return jax.make_jaxpr(jax.grad(loss))(trained, weights, objective.frozen, batch).jaxpr


def resized(sample: Rows, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of so many `rows` like those in `sample`."""
    return {name: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for name, x in sample.items()}


def _abstract(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
