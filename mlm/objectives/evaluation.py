"""Held-out measurements, under masks that depend on nothing but the row."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mlm.console import Progress
from mlm.models.model import ModelDef, Weights
from mlm.objectives.terms import BASELINE, Batch, Term, row_keys
from mlm.pipeline.batches import EvaluationRows
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from mlm.objectives.base import Objective

Measure = Callable[[Weights | None], dict[str, float]]
"""Gives held-out metrics for some weights; without any, only the baselines."""

_SEED = 20181011  # Not the run's seed: runs that differ in theirs are then measured on the same masks.


def held_out_keys(indices: ArrayLike) -> Array:
    return row_keys(_SEED, 0, indices)[0]


def log_frequencies_of(counts: np.ndarray, tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    # Half a count more for each id, so that one the text lacks is unlikely but not impossible.
    smoothed = np.pad(counts * tokenizer.is_text, (0, vocab_size - len(counts))) + 0.5
    return np.log(smoothed / smoothed.sum()).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class HeldOut:
    rows: EvaluationRows
    log_frequencies: np.ndarray | None = None  # [V], in this source's training text, for the baselines.
    name: str = ""  # A named source has its own `loss/NAME` and `baseline_loss/NAME` as well.


class Evaluation:
    def __init__(
        self, objective: "Objective", model_def: ModelDef, sources: Sequence[HeldOut], mesh: Mesh, batch: int
    ) -> None:
        self._objective, self._sources, self._mesh = objective, sources, mesh
        self._batch = min(batch, mesh.round_up(max(len(source.rows.indices) for source in sources)))

        def terms(weights: Weights, frozen: Weights, batch: Batch) -> dict[str, Term]:
            return objective.holding(frozen).terms(model_def.bind(weights), batch, None)

        def corrupt(indices: Array, rows: Batch, table: Array | None) -> tuple[Batch, dict[str, Term]]:
            batch = objective.corrupt_batch(held_out_keys(indices), rows)
            baselines = {} if table is None else objective.baselines(batch, table)
            return batch, {BASELINE + name: term for name, term in baselines.items()}

        self._terms = jax.jit(terms, compiler_options=compiler_options(mesh.device))
        self._corrupt = jax.jit(corrupt)

    def __call__(self, weights: Weights | None) -> dict[str, float]:
        """The objective's means, and its baselines on the very same targets; without weights, only those.

        It is empty if the rows are so few that nothing in them was chosen. Each host reads its own rows,
        and all get the figures.
        """
        overall: dict[str, Any] = collections.defaultdict(float)
        by_source: dict[str, float] = {}
        done, total = 0, sum(len(source.rows.indices) for source in self._sources)
        with self._mesh.active(), Progress("Evaluating", total, unit="rows") as progress:
            weights, places = self._mesh.place(weights), self._mesh.local_rows(self._batch)
            for source in self._sources:
                sums: dict[str, Any] = collections.defaultdict(float)
                table = self._mesh.replicate(source.log_frequencies)
                for number, part in enumerate(source.rows.batches(self._batch, places), 1):
                    batch, terms = self._corrupt(*self._mesh.split_local(part), table)
                    terms |= {} if weights is None else self._terms(weights, self._objective.frozen, batch)
                    for name, term in self._mesh.fetch(terms).items():
                        sums[name] += np.array(term, float)
                        overall[name] += np.array(term, float)
                    progress.update(done + min(number * self._batch, len(source.rows.indices)))
                done += len(source.rows.indices)
                means = self._objective.means(sums) if source.name else {}
                by_source |= {
                    f"{n}/{source.name}": means[n] for n in ("loss", BASELINE + "loss") if n in means
                }
        return self._objective.means(overall) | by_source
