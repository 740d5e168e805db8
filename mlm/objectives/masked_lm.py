"""The masked language model (Devlin et al. 2019), with the further losses of BERT and SpanBERT."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from mlm import masking
from mlm.config import Config
from mlm.errors import UserError
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Model, Weights
from mlm.objectives.masks import MaskingObjective
from mlm.objectives.terms import Batch, Term, cross_entropy
from mlm.pipeline.packing import PackedRows
from mlm.pipeline.pairs import NO_PAIR, PairedRows
from mlm.text.store.token_store import TokenStore
from mlm.text.tokenizers import Tokenizer

BOUNDARY_TARGETS = 15  # Later pieces of a span have the masked loss alone.


class MaskedLM(MaskingObjective):
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self._pairs, self._boundaries = config.loss.next_sentence, config.loss.span_boundary
        further = {"next_sentence_loss": self._pairs, "span_boundary_loss": self._boundaries}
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
        return heads

    def rows(self, store: TokenStore, length: int, source: str) -> PackedRows:
        if not self._pairs:
            return super().rows(store, length, source)
        rows = PairedRows(store, length, self.tokenizer)
        rows.check(source)
        return rows

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        row = super().corrupt(key, row, rate)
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
        hidden = model.at_masks(
            batch["inputs"], batch["segments"], at, types=batch.get("types"), dropout_keys=dropout_keys
        )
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
        return terms

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        surprise = -log_frequencies[batch["targets"]]
        baselines = {self._masked: Term.of(surprise, batch["counted"])}
        if self._boundaries:
            baselines["span_boundary_loss"] = Term.of(surprise, batch["bounded"])
        if self._pairs:
            baselines["next_sentence_loss"] = Term.of(math.log(2), batch["pair_label"] != NO_PAIR)
        return baselines

    def head_start(self) -> Weights:
        return {f"heads.{head}.bias": self.frequency_bias() for head in ("masked_lm", "span_boundary")}
