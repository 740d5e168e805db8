"""The masked language model (Devlin et al. 2019), with BERT's and SpanBERT's further losses, and ours."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mlm import masking
from mlm.config import FURTHER_LOSSES, Config
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec, masked_lm_head
from mlm.models.layers import select
from mlm.models.model import Model, Weights
from mlm.objectives.base import Objective
from mlm.objectives.duplicates import find_duplicates, stems_of
from mlm.objectives.terms import Batch, Term, cross_entropy
from mlm.pipeline.packing import FRAME, PackedRows
from mlm.pipeline.pairs import NO_PAIR, PairedRows
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

BOUNDARY_TARGETS = 15  # Later pieces of a span have the masked loss alone.


class MaskingObjective(Objective):
    """Corrupts rows as `config.masking` says; a subclass brings the heads and the terms."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if tokenizer.special.mask is None:
            raise UserError(f"objective={config.objective} needs a mask token, and this tokenizer has none.")
        self._mask_id = tokenizer.special.mask
        self._starts_word = None if config.masking.unit == "token" else tokenizer.starts_word

    def vocabulary_head(self, architecture: Architecture) -> HeadSpec:
        if architecture.decoder_layers:
            cure = "" if self.config.init else "set model.decoder=false, or "
            raise UserError(
                f"objective={self.config.objective} would leave the decoder untrained; "
                f"{cure}use configs/t5.py."
            )
        return masked_lm_head(architecture, tied=self.config.model.tied_output)

    def frequency_bias(self) -> Array:
        """With this output bias a model starts out knowing the frequencies, and turns to context at once."""
        return jnp.asarray(self.log_frequencies - self.log_frequencies.mean())

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        """Adds `inputs` and `chosen`, [L], and lists the chosen: `at`, `targets` and `counted`, all [T]."""
        settings, tokens = self.config.masking, row["tokens"]
        choose_key, corrupt_key = jax.random.split(key)
        chosen = self._choose(choose_key, row, rate)
        text_ids = np.flatnonzero(self.tokenizer.is_text)
        inputs = masking.corrupt_tokens(
            corrupt_key,
            tokens,
            chosen,
            mask_id=self._mask_id,
            text_ids=text_ids,
            mask_share=settings.mask_share,
            random_share=settings.random_share,
            frequencies=np.exp(self.log_frequencies[text_ids]) if settings.random_by_frequency else None,
            leaders=masking.span_edges(chosen)[0] if settings.unit == "span" else None,
        )
        at, counted = masking.positions_of(
            chosen, masking.most_chosen(len(tokens) - FRAME, self.highest_rate)
        )
        return row | {"inputs": inputs, "chosen": chosen, "at": at, "counted": counted, "targets": tokens[at]}

    def _choose(self, key: Array, row: Batch, rate: Rate) -> Array:
        settings = self.config.masking
        maskable = jnp.asarray(self.tokenizer.is_text)[row["tokens"]] & (row["segments"] > 0)
        if self._starts_word is None:
            return masking.choose_tokens(key, maskable, rate)
        starts = jnp.asarray(self._starts_word)[row["tokens"]]
        if settings.unit == "word":
            return masking.choose_words(key, maskable, starts, rate)
        return masking.choose_spans(
            key, maskable, starts, rate, stop=settings.span_stop, longest=settings.longest_span
        )


class MaskedLM(MaskingObjective):
    """Predicts the chosen tokens, and if asked the next sentence, spans from their edges, and duplicates."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._pairs, self._boundaries = config.loss.next_sentence, config.loss.span_boundary
        self._stems = stems_of(tokenizer) if config.loss.duplicates else None
        if self._pairs and config.data.sentences:
            raise UserError("loss.next_sentence makes pairs of its own; set data.sentences=0.")
        further = {f"{name}_loss": config.loss[name] for name in FURTHER_LOSSES}
        self._masked = "masked_loss" if any(further.values()) else "loss"
        self.loss_weights = {self._masked: 1.0} | {name: weight for name, weight in further.items() if weight}

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        heads = {"masked_lm": self.vocabulary_head(architecture)}
        if self.config.heads.mask_decoder:
            heads["mask_decoder"] = HeadSpec(
                kind="mask_decoder", outputs=0, positions=architecture.max_length
            )
        if self._boundaries:
            heads["span_boundary"] = dataclasses.replace(
                heads["masked_lm"], kind="span_boundary", positions=BOUNDARY_TARGETS, tied=True
            )
        if self._pairs:
            if architecture.token_types < 2:
                cure = "" if self.config.init else "model.token_types=2 or "
                raise UserError(
                    f"loss.next_sentence={self._pairs:g} needs a type for each text of a pair, and "
                    f"the model has {architecture.token_types}; set {cure}loss.next_sentence=0."
                )
            heads["next_sentence"] = HeadSpec(
                outputs=2, pooling="first", dense_width=architecture.width, activation="tanh"
            )
        if self._stems is not None:
            heads["duplicates"] = HeadSpec(outputs=1)
        return heads

    def adopt_heads(self, start: LoadedModel) -> dict[str, HeadSpec]:
        heads = super().adopt_heads(start)
        if {"duplicates", "mask_decoder"} <= heads.keys():
            raise UserError("loss.duplicates does not combine with a mask decoder; set loss.duplicates=0.")
        return heads

    def rows(self, store: TokenStore, length: int, source: str) -> PackedRows:
        if not self._pairs:
            return super().rows(store, length, source)
        rows = PairedRows(store, length, self.tokenizer)
        rows.check(source)
        return rows

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        row = super().corrupt(key, row, rate)
        if self._stems is not None:
            row |= find_duplicates(row, self._stems, self.tokenizer.is_text)
        return row | self._find_boundaries(row) if self._boundaries else row

    def _find_boundaries(self, row: Batch) -> Batch:
        """For each chosen token, the positions around its span. One at a text's edge is not `bounded`."""
        first, last = (edge[row["at"]] for edge in masking.span_edges(row["chosen"]))
        left, right, offsets = first - 1, last + 1, row["at"] - first
        special, tokens = self.tokenizer.special, row["tokens"]
        is_frame = (tokens == special.start) | (tokens == special.end)
        bounded = row["counted"] & ~is_frame[left] & ~is_frame[right] & (offsets < BOUNDARY_TARGETS)
        return {"left": left, "right": right, "offsets": offsets * bounded, "bounded": bounded}

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        wanted = {"masked": batch["at"]}
        if self._boundaries:
            wanted |= {"left": batch["left"], "right": batch["right"]}
        if self._pairs:
            wanted["pair"] = batch["pair_at"][:, None]
        at = jnp.hstack(list(wanted.values()))
        options: dict = {"types": batch.get("types"), "dropout_keys": dropout_keys}
        if self._stems is None:
            hidden = model.at_masks(batch["inputs"], batch["segments"], at, **options)
        else:
            everywhere = model.encoder(batch["inputs"], batch["segments"], **options)
            hidden = select(everywhere, at)
        slots = batch["at"].shape[1]
        states = {name: hidden[:, slots * n : slots * (n + 1)] for n, name in enumerate(wanted)}

        losses, _, right = model.score("masked_lm", states["masked"], batch["targets"])
        terms = {
            self._masked: Term.of(losses, batch["counted"]),
            "accuracy": Term.of(right, batch["counted"]),
        }
        if self._boundaries:
            joined = model.heads["span_boundary"].join(states["left"], states["right"], batch["offsets"])
            losses = model.score("span_boundary", joined, batch["targets"]).losses
            terms["span_boundary_loss"] = Term.of(losses, batch["bounded"])
        if self._pairs:
            labels, paired = batch["pair_label"], batch["pair_label"] != NO_PAIR
            losses, right = cross_entropy(model.logits("next_sentence", states["pair"]), labels * paired)
            terms["next_sentence_loss"] = Term.of(losses, paired)
            terms["next_sentence_accuracy"] = Term.of(right, paired)
        if self._stems is not None:
            scores = model.logits("duplicates", everywhere)[..., 0]
            losses = optax.sigmoid_binary_cross_entropy(scores, batch["duplicated"])
            terms["duplicates_loss"] = Term.of(losses, batch["shown"])
        return terms

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        surprise = -log_frequencies[batch["targets"]]
        baselines = {self._masked: Term.of(surprise, batch["counted"])}
        if self._boundaries:
            baselines["span_boundary_loss"] = Term.of(surprise, batch["bounded"])
        if self._pairs:
            baselines["next_sentence_loss"] = Term.of(math.log(2), batch["pair_label"] != NO_PAIR)
        if self._stems is not None:
            baselines["duplicates_loss"] = Term.of(math.log(2), batch["shown"])
        return baselines

    def head_start(self) -> Weights:
        return {f"heads.{head}.bias": self.frequency_bias() for head in ("masked_lm", "span_boundary")}
