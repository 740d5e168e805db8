"""T5's objective (Raffel et al. 2020, section 3.1.4): a decoder writes out the spans that were cut."""

import math

import jax.numpy as jnp
from jax import Array

from mlm import masking
from mlm.config import Config, default_config, longest_row
from mlm.errors import UserError
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Model
from mlm.models.output_loss import Scores
from mlm.objectives.base import Objective, refuse_further_losses
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.packing import PackedRows
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

SENTINELS = 100


class SpanCorruption(Objective):
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        refuse_further_losses(config, "its encoder never sees a mask")
        if config.data.sentences:
            raise UserError("objective=span_corruption needs rows of its own; set data.sentences=0.")
        self._check_masking()
        self.loss_weights = {"target_loss": 1.0, "z_loss": config.loss.z}
        self._plans = {
            plan.raw + 1: plan for plan in map(self.plan, {config.data.length, longest_row(config)})
        }
        for plan in self._plans.values():
            if (needed := plan.spans) > len(tokenizer.sentinels):
                raise UserError(
                    f"rows of {plan.inputs} have {needed} spans, and the tokenizer has "
                    f"{len(tokenizer.sentinels)} sentinels; start from a T5 model, lower data.length or "
                    "raise masking.mean_span."
                )

    def _check_masking(self) -> None:
        settings, defaults = self.config.masking, default_config().masking
        if settings.final_rate or settings.valid_rate or settings.rate > 0.5:
            raise UserError(
                "objective=span_corruption sizes its rows by one masking.rate, of 0.5 at most; it cannot "
                "follow masking.final_rate or masking.valid_rate."
            )
        if settings.unit != defaults.unit or self.config.heads.mask_decoder:
            raise UserError(
                "objective=span_corruption cuts its own spans (see masking.mean_span) and uses no mask "
                f"token; set masking.unit={defaults.unit} and heads.mask_decoder=false."
            )

    @classmethod
    def fit_tokenizer(cls, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer if len(tokenizer.sentinels) else tokenizer.with_sentinels(SENTINELS)

    def plan(self, length: int) -> masking.NoisePlan:
        return masking.NoisePlan(length, self.config.masking.rate, self.config.masking.mean_span)

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return {"generate": writing_head(architecture, self.config)}

    def rows(self, store: TokenStore, length: int, source: str) -> PackedRows:
        plan = self.plan(length)
        return PackedRows(store, plan.raw + 1, self.tokenizer.special, opened=False, gap=plan.gap)

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        tokens, segments, special = row["tokens"], row["segments"], self.tokenizer.special
        plan = self._plans[len(tokens)]
        chosen = masking.choose_noise(key, (segments > 0) & (tokens != special.end), segments, plan)
        sides = masking.split_at_sentinels(
            tokens, segments, chosen, plan, sentinels=self.tokenizer.sentinels, pad_id=special.pad
        )
        before = shifted(sides["targets"], sides["target_segments"], special.pad)
        return row | sides | {"chosen": chosen, "before": before}

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        losses, log_sums, right = score_written(model, batch, dropout_keys)
        counted = batch["target_segments"] > 0
        return {
            "target_loss": Term.of(losses, counted),
            "z_loss": Term.of(log_sums**2, counted),
            "accuracy": Term.of(right, counted),
        }

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        """Text is guessed by frequency, and a span's end by its mean length. Sentinels' order is given."""
        is_text = jnp.asarray(self.tokenizer.is_text)
        ending = 1 / max(self.config.masking.mean_span, 1.001)
        writes, could_end = is_text[batch["targets"]], is_text[batch["before"]]
        surprise = -log_frequencies[batch["targets"]] * writes
        surprise -= could_end * jnp.where(writes, math.log(1 - ending), math.log(ending))
        counted = batch["target_segments"] > 0
        return {"target_loss": Term.of(surprise, counted), "z_loss": Term.of(0.0, counted)}


def writing_head(architecture: Architecture, config: Config) -> HeadSpec:
    if not architecture.decoder_layers:
        raise UserError(
            f"objective={config.objective} needs a decoder; start from configs/t5.py or a T5 model."
        )
    tied = config.model.tied_output
    scale = architecture.width**-0.5 if tied else 1.0
    return HeadSpec(outputs=architecture.vocab_size, tied=tied, output_bias=False, input_scale=scale)


def shifted(targets: Array, segments: Array, pad_id: int) -> Array:
    """What the decoder reads: each target one place late, behind the pad id."""
    return jnp.where(jnp.diff(segments, prepend=-1) == 0, jnp.roll(targets, 1, axis=-1), pad_id)


def score_written(model: Model, batch: Batch, dropout_keys: Array | None) -> Scores:
    """How well the decoder predicts each of `targets` from the `inputs` and the tokens `before` it."""
    encoded = model.encoder(batch["inputs"], batch["input_segments"], dropout_keys=dropout_keys)
    return model.score("generate", decode(model, encoded, batch, dropout_keys), batch["targets"])


def decode(model: Model, encoded: Array, batch: Batch, dropout_keys: Array | None) -> Array:
    assert model.decoder is not None
    return model.decoder(
        batch["before"],
        model.token_table,
        encoded,
        segments=batch["target_segments"],
        input_segments=batch["input_segments"],
        dropout_keys=dropout_keys,
    )
