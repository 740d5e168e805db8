"""One update, as one sharded program: corrupt, predict, differentiate, apply."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mlm.config import Config
from mlm.models.model import ModelDef, Weights
from mlm.models.stacking import members, stack, unstack
from mlm.objectives.base import Batch, Objective, Term, row_keys
from mlm.optim.embedding_subset import WHOLE_TABLE, EmbeddingSubset
from mlm.optim.optimizer import make_optimizer, rate_factors
from mlm.optim.stacked import layer_by_layer, map_by_name
from mlm.pipeline.packing import Rows
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh


class TrainState(NamedTuple):
    """With `compute.scan`, its arrays are stacked as the blueprint's are."""

    weights: Weights
    optimizer: Any


class Outcome(NamedTuple):
    terms: dict[str, Term]
    gradient_norm: Array
    applied: Array  # False if the loss or a gradient was not finite, and the state was left as it was.


class TrainStep:
    """Calling it dispatches an update and returns at once. The state that is passed in is used up."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        model_def: ModelDef,
        mesh: Mesh,
        microbatches: int = 1,
        subset: EmbeddingSubset = WHOLE_TABLE,
    ) -> None:
        self._objective, self._model_def, self._mesh = objective, model_def, mesh
        self._seed, self._clip, self._microbatches = config.seed, config.optimizer.clip, microbatches
        self._subset = subset
        self._optimizer = layer_by_layer(make_optimizer(config.optimizer, model_def.compute))
        self._rates = rate_factors(model_def.shapes, model_def.architecture.layers, config)
        self._shardings = mesh.shardings(self._outline(model_def.stacked_shapes))
        self.program = jax.jit(
            self._update,
            donate_argnums=0,
            out_shardings=(self._shardings, mesh.everywhere),
            compiler_options=compiler_options(mesh.device),
        )

    def start(self, weights: Weights) -> TrainState:
        weights = self._mesh.place(self._stacked(self._mesh.place(weights)))
        return TrainState(
            weights, jax.jit(self._new_moments, out_shardings=self._shardings.optimizer)(weights)
        )

    def to_save(self, state: TrainState) -> TrainState:
        """With each layer's arrays apart, so that a checkpoint is the same under every setting."""
        return self._mesh.place(map_by_name(unstack, state))

    def restored(self, read: Callable[[str, Any], Any]) -> TrainState:
        """The state that `to_save` gave. `read(item, like)` fetches one of its two items into shards."""
        saved = self._with_shardings(self._outline(self._model_def.shapes))
        # An item at a time, since stacking makes a copy.
        items = (map_by_name(self._stacked, read(item, like)) for item, like in saved._asdict().items())
        return self._mesh.place(TrainState(*items))

    def abstract_state(self) -> TrainState:
        """The shapes and shardings of a state, with no memory behind them."""
        return self._with_shardings(self._outline(self._model_def.stacked_shapes))

    def compile(self, rows: Mapping[str, Any]) -> jax.stages.Compiled:
        """Compiles now what the first call would. Only the shapes of the whole batch's `rows` are read."""
        with self._mesh.active():
            return self.trace(rows).lower().compile()

    def trace(self, rows: Mapping[str, Any]) -> jax.stages.Traced:
        """As `compile`, within the mesh's `active`, but stopping at the jaxpr."""
        mesh = self._mesh
        batch = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh.by_row) for name, x in rows.items()
        }
        scalars = (
            jax.ShapeDtypeStruct((), x.dtype, sharding=mesh.everywhere) for x in self._scalars(0, 0, 0)
        )
        return self.program.trace(self.abstract_state(), self._objective.frozen, batch, *scalars)

    def __call__(
        self, state: TrainState, rows: Rows | Batch, step: int, learning_rate: float, progress: float = 0.0
    ) -> tuple[TrainState, Outcome]:
        """`progress` is the share of the run that is done, for a masking rate that follows it."""
        with self._mesh.active():
            scalars = self._mesh.replicate(self._scalars(step, learning_rate, progress))
            return self.program(state, self._objective.frozen, self._mesh.split(rows), *scalars)

    def _outline(self, shapes: Mapping[str, tuple[int, ...]]) -> TrainState:
        weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        return TrainState(cast(Weights, weights), jax.eval_shape(self._new_moments, weights))

    def _with_shardings(self, outline: TrainState) -> TrainState:
        return jax.tree.map(lambda x, where: x.update(sharding=where), outline, self._mesh.shardings(outline))

    def _stacked(self, arrays: Weights) -> Weights:
        return stack(arrays, [name for name in self._model_def.stacked_shapes if members(name)[0] in arrays])

    def _trained(self, weights: Weights) -> Weights:
        return {name: x for name, x in weights.items() if members(name)[0] in self._rates}

    def _rate(self, name: str, update: Array) -> np.ndarray:
        shares = np.array([self._rates[member] for member in members(name)], np.float32)
        return shares.reshape(-1, *[1] * (update.ndim - 1))

    def _new_moments(self, weights: Weights) -> Any:
        return self._optimizer.init(self._trained(self._subset.narrowed(weights)))

    def _scalars(self, step: int, learning_rate: float, progress: float) -> tuple[np.generic, ...]:
        return np.int32(self._seed), np.int32(step), np.float32(learning_rate), np.float32(progress)

    def _update(
        self, state: TrainState, frozen: Weights, rows: Batch, *scalars: Array
    ) -> tuple[TrainState, Outcome]:
        narrow = state._replace(weights=self._subset.narrowed(state.weights))
        narrow, outcome = self._update_reached(narrow, frozen, self._subset.renumbered(rows), *scalars)
        return narrow._replace(weights=self._subset.widened(narrow.weights, state.weights)), outcome

    def _update_reached(
        self, state: TrainState, frozen: Weights, rows: Batch, *scalars: Array
    ) -> tuple[TrainState, Outcome]:
        seed, step, learning_rate, progress = scalars
        numbers = jax.lax.with_sharding_constraint(jnp.arange(len(rows["tokens"])), self._mesh.by_row)
        corruption_keys, dropout_keys = row_keys(seed, step, numbers)
        batch = self._objective.corrupt_batch(corruption_keys, rows, progress)
        gradients, terms = self._gradients(state.weights, frozen, batch, dropout_keys)

        norm = optax.tree.norm(gradients)
        if self._clip:
            gradients = optax.tree.scale(jnp.minimum(1, self._clip / norm), gradients)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, self._trained(state.weights))
        moved = {n: state.weights[n] + learning_rate * self._rate(n, x) * x for n, x in updates.items()}
        updated = TrainState(state.weights | moved, optimizer)
        finite = jnp.isfinite(norm + sum(terms[name].total for name in self._objective.loss_weights))
        return optax.tree.where(finite, updated, state), Outcome(terms, norm, finite)

    def _gradients(
        self, weights: Weights, frozen: Weights, batch: Batch, keys: Array
    ) -> tuple[Weights, dict[str, Term]]:
        def terms_of(trained: Weights, part: tuple[Batch, Array]) -> dict[str, Term]:
            return self._objective.holding(frozen).terms(self._model_def.bind(weights | trained), *part)

        def loss(trained: Weights, part: Any, whole: dict[str, Term] | None) -> tuple[Array, Any]:
            terms = terms_of(trained, part)
            shares = (
                weight * terms[name].total / jnp.maximum((whole or terms)[name].n, 1)
                for name, weight in self._objective.loss_weights.items()
            )
            return jnp.asarray(sum(shares)), terms

        trained = self._trained(weights)
        gradients = functools.partial(jax.grad(loss, has_aux=True), trained)
        count = count_parts(len(keys) // self._mesh.size, self._microbatches)
        if count == 1:
            return gradients((batch, keys), None)
        # Every n-th row, so that each micro-batch has rows on every device and none has to move.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        # Each term is divided by its count in the whole batch. Only the counts of this first pass are used,
        # so the compiler drops the model from it.
        whole = jax.tree.map(jnp.sum, jax.lax.map(functools.partial(terms_of, trained), parts))
        return _add_up(lambda part: gradients(part, whole), parts, like=(trained, whole))


def count_parts(rows: int, wanted: int) -> int:
    """A phase of longer rows has fewer of them, which may not divide as the first phase's do."""
    return next(n for n in range(min(wanted, rows), rows + 1) if rows % n == 0)


def _add_up(function: Callable[[Any], Any], parts: Any, like: Any) -> Any:
    def add(total: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(total, function(part)), None

    return jax.lax.scan(add, optax.tree.zeros_like(like), parts)[0]
