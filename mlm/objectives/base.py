"""The contract between an objective and the loop."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from mlm.config import FURTHER_LOSSES, Config
from mlm.config.sizes import continuing_rate, longest_row
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import WHOLE_TABLE, EmbeddingSubset, Model, ModelDef, Weights
from mlm.objectives.evaluation import Evaluation, Measure
from mlm.objectives.terms import BASELINE, Batch, Term
from mlm.objectives.text_data import MadeUpTexts, Texts
from mlm.pipeline.packing import PackedRows, Rows
from mlm.pipeline.sentences import SentenceRows
from mlm.runtime.mesh import Mesh
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer
from mlm.workdir.directory import Record

_RASH_FACTOR = 20  # Times the default rate.

Train = Callable[[Weights, Callable[[Rows], Rows]], Weights]
"""Takes a copy of the weights through the run's steps, with each batch changed by the function."""


class Objective(abc.ABC):
    """A corruption, the heads that undo it, and the terms that say how well they did.

    A subclass needs `heads`, `corrupt` and `terms`. The rest has the defaults of pretraining on packed text.
    """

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

    @abc.abstractmethod
    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        """The heads to train. One that `init` has under the same name is taken from there."""

    def rows(self, store: TokenStore, length: int, source: str) -> PackedRows:
        """The rows that `corrupt` takes. `source` names the text in messages."""
        if share := self.config.data.sentences:
            return SentenceRows(store, length, self.tokenizer, share)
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
        """Signs of collapse in held-out metrics from the second half of a run."""
        return [
            f"{name} is no better than its baseline; it needs more steps or text, or a lower learning rate."
            for name in self.loss_weights
            if name != "loss" and metrics.get(name, 0) >= metrics.get(BASELINE + name, 0) > 0
        ]

    def knowing(self, log_frequencies: np.ndarray) -> Self:
        """A copy that has the tokens' frequencies in the training text."""
        informed = copy.copy(self)
        informed.log_frequencies = log_frequencies
        return informed

    def holding(self, frozen: Mapping[str, Array]) -> Self:
        """A copy with these `frozen` arrays, which a program takes as arguments and not as constants."""
        holder = copy.copy(self)
        holder.frozen = frozen
        return holder

    @property
    def highest_rate(self) -> float:
        """The highest masking rate of the run, which bounds the number of targets in a row."""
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
        """Corrupts each row with its own one of `keys`, at the rate for this `progress`."""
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
        """Adds metrics that are no mean themselves, but follow from the means."""
        return means

    # The trainer calls the rest once each, in this order. Tasks and distillation override them.

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Any:
        """Finds the config's data, as a `DataSource`. A `dry_run` may make up what is slow to read."""
        if config.init and not config.data.train and not dry_run:
            raise UserError(f"init={config.init} needs text to continue on; add --config.data.train=FILES.")
        return MadeUpTexts() if dry_run else Texts.of(config)

    @classmethod
    def changes_since(cls, record: Record) -> list[str]:
        """Names what else than settings and data forbids resuming the recorded run."""
        return []

    @classmethod
    def load_start(cls, config: Config) -> LoadedModel | None:
        """The trained model to start from, if there is one."""
        return load_model(config.init, on_host=True) if config.init else None

    @classmethod
    def configure(cls, config: Config, pretrained: Architecture | None, pretraining_tokens: int) -> None:
        """Checks the settings, and fills in open ones for which it has defaults of its own."""
        return

    @classmethod
    def fit_tokenizer(cls, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer that a new model needs, given one that was trained or named."""
        return tokenizer

    @classmethod
    def create(cls, config: Config, start: LoadedModel, source: Any, device: Any) -> Self:
        """Makes the objective for a run from the model `start`."""
        rate, usual = config.train.learning_rate, continuing_rate(config, start.architecture)
        if config.init and rate > _RASH_FACTOR * usual:
            log.warning(
                f"train.learning_rate={rate:g} may undo what {config.init} has learnt; {usual:g} is usual."
            )
        return cls(config, start.tokenizer)

    def adopt_heads(self, start: LoadedModel) -> dict[str, HeadSpec]:
        """Its `heads`, with those that `start` has under the same names in their place."""
        wanted = self.heads(start.architecture)
        if "masked_lm" in wanted and "mask_decoder" in start.heads:  # The one was trained on the other.
            wanted["mask_decoder"] = start.heads["mask_decoder"]
        heads = {name: start.heads.get(name, head).without_usage() for name, head in wanted.items()}
        _check_heads(self.config, wanted, heads)
        return heads

    def dataset(self, source: Any, start: LoadedModel, mesh: Mesh) -> Any:
        """Tokenizes and batches what `read_data` found, as a `Dataset`."""
        return source.dataset(self, start.architecture.vocab_size, mesh.size)

    def fitted(self, data: Any) -> Self:
        """The objective with what it learns from the `dataset`."""
        return self.knowing(data.log_frequencies)

    def accumulating(self, microbatches: int) -> tuple[Self, int]:
        """The objective that the step runs, and the microbatches whose gradients the step itself sums."""
        return self, microbatches

    def embedding_subset(self, data: Any) -> EmbeddingSubset:
        """The rows of the token table that training can reach."""
        return WHOLE_TABLE

    def evaluator(self, data: Any, model_def: ModelDef, mesh: Mesh, batch: int) -> Measure:
        """A function from weights to metrics on the held-out data."""
        return Evaluation(self, model_def, data.held_out, mesh, batch)

    def facts(self, data: Any, model_def: ModelDef, weights: Weights, mesh: Mesh, batch: int) -> dict:
        """What else `run.json` keeps under `data`, measured before the first step."""
        return {}

    def rehearse(
        self, data: Any, model_def: ModelDef, mesh: Mesh, weights: Weights, train: Train
    ) -> tuple[Weights, dict]:
        """May `train` on trial, as cross-validation does. Returns the first weights, and more `facts`."""
        return weights, {}

    def finish(
        self, data: Any, model_def: ModelDef, mesh: Mesh, weights: Weights, facts: dict
    ) -> tuple[Weights, dict[str, float]]:
        """The weights to save after the last step, and more metrics for that step."""
        return weights, {}


def _check_heads(config: Config, wanted: dict[str, HeadSpec], heads: dict[str, HeadSpec]) -> None:
    for head in heads.values():
        if head.kind in ("mask_decoder", "generator") and 0 < head.positions < longest_row(config):
            raise UserError(
                f"rows of {longest_row(config)} are beyond the {head.positions} positions of the mask "
                "decoder; lower data.length or train.long_factor."
            )
    for name in ("generator", "replaced"):
        ours, theirs = (vars(each[name]) if name in each else {} for each in (wanted, heads))
        if at_odds := [f"{key}={value}" for key, value in theirs.items() if ours[key] != value]:
            log.warning(f"the {name} head follows init={config.init}, not the config: {', '.join(at_odds)}.")


def refuse_further_losses(config: Config, reason: str) -> None:
    """Refuses the losses that only masked LM has."""
    for term in FURTHER_LOSSES:
        if config.loss[term]:
            raise UserError(
                f"loss.{term} belongs to objective=masked_lm. With objective={config.objective} {reason}; "
                f"set loss.{term}=0."
            )
