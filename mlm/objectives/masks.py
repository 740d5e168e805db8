"""What all objectives that put a mask token into the text have in common."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm import masking
from mlm.config import Config
from mlm.errors import UserError
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec, masked_lm_head
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch
from mlm.pipeline.packing import FRAME
from mlm.text.tokenizers import Tokenizer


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
