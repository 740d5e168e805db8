"""The contract between an objective and the loop."""

import abc
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mlm.config import Config
from mlm.errors import UserError
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Model, Weights
from mlm.pipeline.packing import PackedRows
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

Batch = dict[str, Array]

BASELINE = "baseline_"
"""Before a figure's name, it gives that of the same figure for a guess that has learnt nothing."""


class Term(NamedTuple):
    """A mean in the making. It is divided only once all devices and micro-batches have added theirs."""

    total: Array
    n: Array

    @classmethod
    def of(cls, values: ArrayLike, counted: Array) -> "Term":
        return cls(jnp.where(counted, values, 0).sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32))


class Objective(abc.ABC):
    """A corruption, the heads that undo it, and the terms that say how well they did."""

    loss_weights: Mapping[str, float] = {"loss": 1.0}
    """The terms whose weighted means add up to the loss. The others are only reported."""
    frozen: Mapping[str, Array] = {}
    """Large arrays that `terms` reads and no update changes, such as a teacher's weights."""
    trained: tuple[str, ...] = ("heads.", "encoder.", "decoder.")
    """How the names of the weights that it trains begin."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.log_frequencies = np.full(tokenizer.size, -np.log(tokenizer.size), np.float32)
        """Of each id in the training text, once that has been read."""

    @classmethod
    def fit_tokenizer(cls, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer that a new model needs, given one that was trained or named."""
        return tokenizer

    @abc.abstractmethod
    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        """The heads to train. One that `init` has under the same name is taken from there."""

    def rows(self, store: TokenStore, length: int, source: str) -> PackedRows:
        """The rows that `corrupt` takes. `source` names the text in messages."""
        return PackedRows(store, length, self.tokenizer.special)

    @abc.abstractmethod
    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        """Adds `inputs` and `chosen`, and whatever else `terms` needs, to one row of [L] arrays."""

    @abc.abstractmethod
    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        """Sums and counts over a batch of corrupted rows."""

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        """Some of those terms for a guess that ignores the input, such as each token by its frequency."""
        return {}

    def head_start(self) -> Weights:
        """Values for new weights that are better than random ones."""
        return {}

    def warnings(self, metrics: Mapping[str, float]) -> list[str]:
        """Signs of collapse in held-out figures from the second half of a run."""
        return [
            f"{name} is no better than its baseline; it needs more steps or text, or a lower learning rate."
            for name in self.loss_weights
            if name != "loss" and metrics.get(name, 0) >= metrics.get(BASELINE + name, 0) > 0
        ]

    def knowing(self, log_frequencies: np.ndarray) -> Self:
        informed = copy.copy(self)
        informed.log_frequencies = log_frequencies
        return informed

    def holding(self, frozen: Mapping[str, Array]) -> Self:
        """A program takes these as arguments, or they would be compiled into it as constants."""
        holder = copy.copy(self)
        holder.frozen = frozen
        return holder

    @property
    def highest_rate(self) -> float:
        settings = self.config.masking
        return max(settings.rate, settings.final_rate or 0, settings.valid_rate or 0)

    def rate_at(self, progress: Rate | None) -> Rate:
        """The masking rate when `progress`, from 0 to 1, of the run is done; with None, on held-out text."""
        settings = self.config.masking
        if progress is None:
            return settings.valid_rate or settings.final_rate or settings.rate
        if settings.final_rate is None:
            return settings.rate
        return settings.rate + progress * (settings.final_rate - settings.rate)

    def corrupt_batch(self, keys: Array, rows: Mapping[str, Any], progress: Rate | None = None) -> Batch:
        return jax.vmap(lambda key, row: self.corrupt(key, row, self.rate_at(progress)))(keys, dict(rows))

    def means(self, terms: Mapping[str, Any]) -> dict[str, float]:
        """Divides terms that were summed on the host, and adds the `loss`. An empty term has no mean."""
        means = self.derive({name: float(total / n) for name, (total, n) in terms.items() if n > 0})
        measured = [name for name in self.loss_weights if name in means]
        if measured:
            means["loss"] = sum(self.loss_weights[name] * means[name] for name in measured)
        if all(BASELINE + name in means for name in measured or self.loss_weights):
            guesses = (
                self.loss_weights[name] * means[BASELINE + name] for name in measured or self.loss_weights
            )
            means[BASELINE + "loss"] = sum(guesses)
        return means

    def derive(self, means: dict[str, float]) -> dict[str, float]:
        """Adds figures that are no mean themselves, but follow from the means."""
        return means


def refuse_further_losses(config: Config, reason: str) -> None:
    for term in ("next_sentence", "span_boundary"):
        if config.loss[term]:
            raise UserError(
                f"loss.{term} belongs to objective=masked_lm. With objective={config.objective} {reason}; "
                f"set loss.{term}=0."
            )


def row_keys(seed: ArrayLike, step: ArrayLike, rows: ArrayLike) -> tuple[Array, Array]:
    """Keys for corruption and for dropout that depend on nothing but a row's global number and the step."""
    step_key = jax.random.fold_in(jax.random.key(seed), step)
    keys = jax.vmap(lambda row: jax.random.split(jax.random.fold_in(step_key, row)))(jnp.asarray(rows))
    return keys[:, 0], keys[:, 1]
