"""The contract between an objective and the loop."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mlm.config import Config
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Model, Weights
from mlm.text.tokenizers import Tokenizer

Batch = dict[str, Array]


class Term(NamedTuple):
    """A mean in the making. It is divided only once all devices and micro-batches have added theirs."""

    total: Array
    n: Array

    @classmethod
    def of(cls, values: Array, counted: Array) -> "Term":
        return cls(jnp.where(counted, values, 0).sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32))


class Objective(abc.ABC):
    """A corruption, the heads that undo it, and the terms that say how well they did."""

    loss_weights: ClassVar[Mapping[str, float]] = {"loss": 1.0}
    """The terms whose weighted means add up to the loss. The others are only reported."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer

    @abc.abstractmethod
    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        """The heads to train. One that `init` has under the same name is taken from there."""

    @abc.abstractmethod
    def corrupt(self, key: Array, row: Batch) -> Batch:
        """Adds `inputs` and `chosen`, and whatever else `terms` needs, to one row of [L] arrays."""

    @abc.abstractmethod
    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        """Sums and counts over a batch of corrupted rows."""

    def baseline(self, batch: Batch, log_frequencies: Array) -> Term | None:
        """The loss of guessing each token by its frequency, where that means something."""
        return None

    def head_start(self, log_frequencies: np.ndarray) -> Weights:
        """Values for new weights that are better than random ones."""
        return {}

    def corrupt_batch(self, keys: Array, rows: Mapping[str, Any]) -> Batch:
        return jax.vmap(self.corrupt)(keys, dict(rows))

    def means(self, terms: Mapping[str, Any]) -> dict[str, float]:
        """Divides terms that were summed on the host, and adds the `loss`. An empty term has no mean."""
        means = {name: float(total / n) for name, (total, n) in terms.items() if n > 0}
        weighted = [weight * means[name] for name, weight in self.loss_weights.items() if name in means]
        return means | {"loss": sum(weighted)} if weighted else means


def row_keys(seed: ArrayLike, step: ArrayLike, rows: ArrayLike) -> tuple[Array, Array]:
    """Keys for corruption and for dropout that depend on nothing but a row's global number and the step."""
    step_key = jax.random.fold_in(jax.random.key(seed), step)
    keys = jax.vmap(lambda row: jax.random.split(jax.random.fold_in(step_key, row)))(jnp.asarray(rows))
    return keys[:, 0], keys[:, 1]
