"""Held-out measurements, under masks that depend on nothing but the row."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from mlm.console import Progress
from mlm.models.model import Blueprint, Weights
from mlm.objectives.base import Batch, Objective, Term, row_keys
from mlm.pipeline.batches import EvaluationRows
from mlm.runtime.mesh import Mesh

_SEED = 20181011  # Not the run's seed: runs that differ in theirs are then measured on the same masks.


class Evaluation:
    def __init__(
        self, objective: Objective, blueprint: Blueprint, rows: EvaluationRows, mesh: Mesh, batch: int
    ) -> None:
        self._objective, self._rows, self._mesh = objective, rows, mesh
        self._batch = min(batch, mesh.round_up(len(rows.indices)))

        def terms(weights: Weights, batch: Batch) -> dict[str, Term]:
            return objective.terms(blueprint.bind(weights), batch, None)

        def corrupt(indices: Array, rows: Batch) -> Batch:
            return objective.corrupt_batch(row_keys(_SEED, 0, indices)[0], rows)

        self._terms, self._corrupt = jax.jit(terms), jax.jit(corrupt)

    def __call__(self, weights: Weights) -> dict[str, float]:
        """The objective's means. It is empty if the rows are so few that nothing in them was chosen."""
        return self._objective.means(self._add_up(self._terms, weights))

    def baseline(self, log_frequencies: np.ndarray) -> float | None:
        """The loss of guessing by frequency, on the very targets that the model is measured on."""

        def terms(table: Array, batch: Batch) -> dict[str, Term]:
            term = self._objective.baseline(batch, table)
            return {} if term is None else {"baseline": term}

        return self._objective.means(self._add_up(jax.jit(terms), log_frequencies)).get("baseline")

    def _add_up(self, measure: Callable[[Any, Batch], dict[str, Term]], argument: Any) -> dict[str, Any]:
        sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))
        with self._mesh.active(), Progress("Evaluating", len(self._rows.indices), unit="rows") as progress:
            argument = self._mesh.replicate(argument)
            for number, rows in enumerate(self._rows.batches(self._batch)):
                terms = measure(argument, self._corrupt(*self._mesh.split(rows)))
                for name, term in jax.device_get(terms).items():
                    sums[name] += term
                progress.update(min((number + 1) * self._batch, len(self._rows.indices)))
        return sums
