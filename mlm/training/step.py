"""One update, as one sharded program: corrupt, predict, differentiate, apply."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mlm.config import Config
from mlm.models.blocks import stack
from mlm.models.model import WHOLE_TABLE, EmbeddingSubset, ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch, Term, row_keys
from mlm.optim.optimizer import make_optimizer, restacked, unstacked
from mlm.pipeline.packing import Rows
from mlm.plugins import SHIPPED
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh


class TrainState(NamedTuple):
    """The weights and the optimiser's state. With `compute.scan`, like layers are stacked."""

    weights: Weights
    optimizer: Any


class Outcome(NamedTuple):
    terms: dict[str, Term]
    gradient_norm: Array
    applied: Array  # False if the loss or a gradient was not finite, and the state was left as it was.


class TrainStep:
    """The compiled update, and the making, saving and restoring of its state."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        model_def: ModelDef,
        mesh: Mesh,
        microbatches: int = 1,
        subset: EmbeddingSubset = WHOLE_TABLE,
    ) -> None:
        self._config, self._objective, self._model_def, self._mesh = config, objective, model_def, mesh
        self._microbatches = microbatches
        self._compiling: Future | None = None
        # A user's optimiser may decay, or take norms over, the rows that have no gradient.
        self._subset = subset if config.optimizer.kind in SHIPPED["optimizer.kind"] else WHOLE_TABLE
        weights: Any = {n: jax.ShapeDtypeStruct(x, jnp.float32) for n, x in model_def.stacked_shapes.items()}
        self.abstract_state = self._sharded(TrainState(weights, jax.eval_shape(self._init, weights)))
        self.program = jax.jit(
            self._update,
            donate_argnums=0,
            out_shardings=(mesh.shardings(self.abstract_state), mesh.everywhere),
            compiler_options=compiler_options(mesh.device),
        )

    def __call__(
        self, state: TrainState, rows: Rows | Batch, step: int, learning_rate: float, progress: float = 0.0
    ) -> tuple[TrainState, Outcome]:
        """Dispatches an update and returns at once. `state` is donated, and cannot be used again.

        `progress` is the share of the run that is done, for a masking rate that follows it.
        """
        self._await_compiler()
        with self._mesh.active():
            scalars = self._mesh.replicate(self._scalars(step, learning_rate, progress))
            return self.program(state, self._objective.frozen, self._mesh.split(rows), *scalars)

    def _update(
        self, state: TrainState, frozen: Weights, rows: Batch, *scalars: Array
    ) -> tuple[TrainState, Outcome]:
        seed, step, learning_rate, progress = scalars
        weights, rows = self._subset.narrowed(state.weights), self._subset.renumbered(rows)
        numbers = jax.lax.with_sharding_constraint(jnp.arange(len(rows["tokens"])), self._mesh.by_row)
        corruption_keys, dropout_keys = row_keys(seed, step, numbers)
        batch = self._objective.corrupt_batch(corruption_keys, rows, progress)
        gradients, terms = self._gradients(weights, frozen, batch, dropout_keys)

        trained, norm = trained_weights(weights, self._objective), optax.tree.norm(gradients)
        updates, moments = self._optimizer(learning_rate).update(
            gradients, state.optimizer, trained, norm=norm
        )
        updated = weights | optax.apply_updates(trained, updates), moments

        finite = jnp.isfinite(norm + sum(terms[name].total for name in self._objective.loss_weights))
        weights, moments = optax.tree.where(finite, updated, (weights, state.optimizer))
        return TrainState(self._subset.widened(weights, state.weights), moments), Outcome(terms, norm, finite)

    def _gradients(
        self, weights: Weights, frozen: Weights, batch: Batch, keys: Array
    ) -> tuple[Weights, dict[str, Term]]:
        def terms_of(trained: Weights, microbatch: tuple[Batch, Array]) -> dict[str, Term]:
            return self._objective.holding(frozen).terms(self._model_def.bind(weights | trained), *microbatch)

        def loss(trained: Weights, microbatch: Any, whole: dict[str, Term] | None) -> tuple[Array, Any]:
            terms = terms_of(trained, microbatch)
            shares = (
                weight * terms[name].total / jnp.maximum((whole or terms)[name].n, 1)
                for name, weight in self._objective.loss_weights.items()
            )
            return jnp.asarray(sum(shares)), terms

        trained = trained_weights(weights, self._objective)
        gradients = functools.partial(jax.grad(loss, has_aux=True), trained)
        n = count_microbatches(len(keys) // self._mesh.size, self._microbatches)
        if n == 1:
            return gradients((batch, keys), None)

        # Gradient accumulation. A microbatch is every n-th row, so that no row has to leave its device.
        microbatches = jax.tree.map(lambda x: x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        # Each term is divided by its count in the whole batch. Only the counts of this first pass are used,
        # so the compiler drops the model from it.
        whole = jax.tree.map(jnp.sum, jax.lax.map(functools.partial(terms_of, trained), microbatches))

        def accumulate(total: Any, microbatch: Any) -> tuple[Any, None]:
            return optax.tree.add(total, gradients(microbatch, whole)), None

        return jax.lax.scan(accumulate, optax.tree.zeros_like((trained, whole)), microbatches)[0]

    def start(self, weights: Weights) -> TrainState:
        """Shards `weights`, and adds a new optimiser state."""
        weights = self._mesh.place(stack(self._mesh.place(weights), self._model_def.stacked_shapes))
        shardings = self._mesh.shardings(self.abstract_state).optimizer
        return TrainState(weights, jax.jit(self._init, out_shardings=shardings)(weights))

    def to_save(self, state: TrainState) -> TrainState:
        """Unstacks the layers, so that a checkpoint is the same under every setting."""
        return self._mesh.place(unstacked(state))

    def restored(self, read: Callable[[str, Any], Any]) -> TrainState:
        """Rebuilds what `to_save` was given. `read(item, like)` fetches one of its two items into shards."""
        saved = self._sharded(jax.eval_shape(unstacked, self.abstract_state))
        # An item at a time, since stacking makes a copy.
        items = map(restacked, map(read, saved._fields, saved), self.abstract_state)
        return self._mesh.place(TrainState(*items))

    def compile(self, rows: Mapping[str, Any]) -> jax.stages.Compiled:
        """Compiles now what the first call would. Only the shapes of the whole batch's `rows` are read."""
        self._await_compiler()
        with self._mesh.active():
            return self.trace(rows).lower().compile()

    def compile_in_background(self, rows: Mapping[str, Any]) -> None:
        """As `compile`, but returns once the update is traced. The compiler leaves cores free."""

        def compile(lowered: jax.stages.Lowered) -> None:
            with self._mesh.active():
                lowered.compile()

        pool = ThreadPoolExecutor(1)
        with self._mesh.active():
            self._compiling = pool.submit(compile, self.trace(rows).lower())
        pool.shutdown(wait=False)

    def _await_compiler(self) -> None:
        if self._compiling:
            self._compiling.result()

    def trace(self, rows: Mapping[str, Any]) -> jax.stages.Traced:
        """Traces the update as far as the jaxpr. The mesh must be `active`."""
        by_row, everywhere = self._mesh.by_row, self._mesh.everywhere
        batch = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row) for name, x in rows.items()}
        scalars = (jax.ShapeDtypeStruct((), x.dtype, sharding=everywhere) for x in self._scalars(0, 0, 0))
        return self.program.trace(self.abstract_state, self._objective.frozen, batch, *scalars)

    def _optimizer(self, learning_rate: Array | float) -> Any:
        layers, compute = self._model_def.architecture.distinct_layers, self._model_def.compute
        return make_optimizer(self._config, layers, learning_rate, compute)

    def _init(self, weights: Weights) -> Any:
        trained = trained_weights(self._subset.narrowed(weights), self._objective)
        return self._optimizer(self._config.train.learning_rate).init(trained)

    def _sharded(self, state: TrainState) -> TrainState:
        return jax.tree.map(lambda x, where: x.update(sharding=where), state, self._mesh.shardings(state))

    def _scalars(self, step: int, learning_rate: float, progress: float) -> tuple[np.generic, ...]:
        return np.int32(self._config.seed), np.int32(step), np.float32(learning_rate), np.float32(progress)


def trained_weights(weights: Mapping[str, Any], objective: Objective) -> dict[str, Any]:
    """Picks the weights that get gradients and updates."""
    prefixes = ("heads.",) if objective.config.train.freeze_body else objective.trained
    return {name: x for name, x in weights.items() if name.startswith(prefixes)}


def count_microbatches(rows: int, wanted: int) -> int:
    """Gives the first divisor of `rows` from `wanted` up: a phase of longer rows has fewer of them."""
    return next(n for n in range(min(wanted, rows), rows + 1) if rows % n == 0)
