"""Replaced-token detection (Clark et al. 2020), also in DeBERTa v3's form (He et al. 2023)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mlm import masking
from mlm.config import Config
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.heads import GeneratorHead
from mlm.models.model import Model, Weights
from mlm.models.output_loss import chunk_size
from mlm.objectives.base import refuse_further_losses
from mlm.objectives.masked_lm import MaskingObjective
from mlm.objectives.terms import BASELINE, Batch, Term, cross_entropy
from mlm.text.tokenizers import Tokenizer

FEWEST_REPLACED = 0.1  # As a share of the chosen tokens.
LEAST_AUC = 0.55
_BINS, _REACH = 2_048, 16.0  # Of the histogram of the detector's logits, on either side of zero.


class ReplacedTokens(MaskingObjective):
    """A small generator fills in the masks, and the encoder says of every token whether it was replaced."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        refuse_further_losses(config, "its encoder never sees a mask")
        self.loss_weights = {"generator_loss": 1.0, "detection_loss": config.loss.detection}

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        settings, options = self.config.generator, self.config.heads
        generator = dataclasses.replace(
            self.vocabulary_head(architecture),
            kind="generator",
            width_share=settings.width_share
            or (1 / 3 if architecture.heads == 12 else 1 / 4),  # ELECTRA's sizes.
            depth_share=settings.depth_share,
            own_embeddings=settings.embeddings == "disentangled",
            positions=architecture.max_length if options.mask_decoder else 0,
        )
        detector = HeadSpec(
            kind="detector" if options.detector_sees_first else "plain",
            outputs=1,
            dense_width=architecture.width,
            activation=architecture.activation,
        )
        return {"generator": generator, "replaced": detector}

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        mask_key, sample_key = jax.random.split(key)
        row = super().corrupt(mask_key, row, rate)
        return row | {"draws": jax.random.uniform(sample_key, (len(row["at"]), 2))}

    def replace(self, logits: Array, batch: Batch) -> Array:
        """The original rows, [B, L], with a sample from the generator's `logits` at each chosen position."""
        return _inserted(self._sample(logits, batch["draws"]), batch)

    def _sample(self, logits: Array, draws: Array) -> Array:
        allowed = np.pad(self.tokenizer.is_text, (0, logits.shape[-1] - self.tokenizer.size))
        return masking.sample_tokens(draws, jax.lax.stop_gradient(logits), allowed)

    def _generate(self, generator: GeneratorHead, batch: Batch, keys: Array | None) -> tuple[Array, ...]:
        """The generator's losses, whether it was right, and its samples: all [B, T]."""
        states = generator.states(batch["inputs"], batch["segments"], batch["at"], keys)
        if (share := chunk_size(generator.spec.outputs) / generator.spec.outputs) == 1:
            logits = generator(states, generator.token_table)
            return *cross_entropy(logits, batch["targets"]), self._sample(logits, batch["draws"])
        losses, _, right = generator.score(states, generator.token_table, batch["targets"])
        # A sample needs all of its logits, so here it is the positions that take turns.
        fixed, by_position = jax.lax.stop_gradient(
            (generator, (states.swapaxes(0, 1), batch["draws"].swapaxes(0, 1)))
        )
        samples = jax.lax.map(
            lambda at: self._sample(fixed(at[0], fixed.token_table), at[1]),
            by_position,
            batch_size=math.ceil(share * states.shape[1]),
        )
        return losses, right, samples.T

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        segments, real = batch["segments"], batch["segments"] > 0
        losses, right, samples = self._generate(model.heads["generator"], batch, dropout_keys)

        shown = _inserted(samples, batch)
        replaced = shown != batch["tokens"]  # A sample that hits the original counts as original.
        hidden = model.encoder(shown, segments, dropout_keys=dropout_keys)
        scores = model.logits("replaced", hidden, segments)[..., 0]
        flagged = real & (scores > 0)
        held_out = {"detection_auc": _histogram(scores, replaced, real)} if dropout_keys is None else {}
        return held_out | {
            "generator_loss": Term.of(losses, batch["counted"]),
            "generator_accuracy": Term.of(right, batch["counted"]),
            "replaced_share": Term.of(replaced, real),
            "detection_loss": Term.of(optax.sigmoid_binary_cross_entropy(scores, replaced), real),
            "detection_accuracy": Term.of(flagged == replaced, real),
            "detection_precision": Term.of(replaced, flagged),
            "detection_recall": Term.of(flagged, replaced),
        }

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        return {"generator_loss": Term.of(-log_frequencies[batch["targets"]], batch["counted"])}

    def means(self, terms: Mapping[str, Any]) -> dict[str, float]:
        means = super().means({name: term for name, term in terms.items() if name != "detection_auc"})
        replaced, tokens = np.array(terms.get("detection_auc", [[0], [0]]), float)
        if 0 < replaced.sum() < tokens.sum():
            means |= {"detection_auc": _auc(replaced, tokens - replaced), BASELINE + "detection_auc": 0.5}
        return means

    def derive(self, means: dict[str, float]) -> dict[str, float]:
        """Detection is set against the share replaced alone, and against always answering "original"."""
        if (share := means.get("replaced_share")) is None:
            return means
        entropy = -sum(p * math.log(p) for p in (share, 1 - share) if p > 0)
        return means | {BASELINE + "detection_loss": entropy, BASELINE + "detection_accuracy": 1 - share}

    def head_start(self) -> Weights:
        rate = min(self.config.masking.rate, 0.99)
        odds = jnp.full(1, math.log(rate / (1 - rate)))
        return {"heads.generator.bias": self.frequency_bias(), "heads.replaced.bias": odds}

    def warnings(self, metrics: Mapping[str, float]) -> list[str]:
        signs = super().warnings(metrics)
        if metrics.get("detection_auc", 1) < LEAST_AUC:  # Recall says little: it is low early in good runs.
            signs.append(
                "the encoder cannot tell replaced tokens apart; it needs more steps, or has collapsed."
            )
        if metrics.get("replaced_share", 1) < FEWEST_REPLACED * self.rate_at(None):
            signs.append(
                "the generator restores nearly every token, which leaves little to detect; it may know the "
                "text by heart. Add text, or lower generator.width_share."
            )
        return signs


def _histogram(scores: Array, replaced: Array, real: Array) -> Term:
    """The replaced tokens and all tokens in each bin of scores. Unlike ranks, these add up over batches."""
    bins = jnp.clip((scores + _REACH) * (_BINS / 2 / _REACH), 0, _BINS - 1).astype(jnp.int32)
    return Term(*(jnp.zeros(_BINS).at[bins].add(counted & real) for counted in (replaced, real)))


def _auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The area under the ROC curve, from counts by rising score. A tie counts half."""
    below = negatives.cumsum() - negatives / 2
    return float(positives @ below / (positives.sum() * negatives.sum()))


def _inserted(samples: Array, batch: Batch) -> Array:
    slot = jnp.maximum(jnp.cumsum(batch["chosen"], axis=1) - 1, 0)
    return jnp.where(batch["chosen"], jnp.take_along_axis(samples, slot, axis=1), batch["tokens"])
