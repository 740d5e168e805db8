"""Trains only those rows of the token table that a task's examples reach.

The others would never have a gradient, and they are most of a small or multilingual model's weights.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.models.model import TOKEN_TABLE, Weights


@dataclasses.dataclass(frozen=True)
class EmbeddingSubset:
    ids: np.ndarray | None = None  # Sorted. Without them, the whole table is trained.

    def narrowed(self, weights: Weights) -> Weights:
        """Cuts the token table down to the subset."""
        return weights if self.ids is None else weights | {TOKEN_TABLE: weights[TOKEN_TABLE][self.ids]}

    def renumbered(self, rows: dict[str, Array]) -> dict[str, Array]:
        """Turns token ids into row numbers of the narrowed table."""
        if self.ids is None:
            return rows
        places = np.searchsorted(self.ids, np.arange(self.ids[-1] + 1)).astype(np.int32)
        return rows | {"tokens": jnp.asarray(places)[rows["tokens"]]}

    def widened(self, narrow: Weights, whole: Weights) -> Weights:
        """Writes the narrowed table back into the `whole` one."""
        if self.ids is None:
            return narrow
        reached = whole[TOKEN_TABLE].at[self.ids]
        table = reached.set(narrow[TOKEN_TABLE], indices_are_sorted=True, unique_indices=True)
        return narrow | {TOKEN_TABLE: table}


WHOLE_TABLE = EmbeddingSubset()
