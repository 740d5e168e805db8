"""The masked language model (Devlin et al. 2019, section 3.1)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm import masking
from mlm.config import Config
from mlm.errors import UserError
from mlm.models.architecture import Architecture, HeadSpec, masked_lm_head
from mlm.models.model import Model, Weights
from mlm.objectives.base import Batch, Objective, Term
from mlm.objectives.losses import cross_entropy
from mlm.pipeline.packing import FRAME
from mlm.text.tokenizers import Tokenizer


class MaskedLM(Objective):
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if tokenizer.special.mask is None:
            raise UserError("objective=masked_lm needs a mask token, and this tokenizer has none.")
        self._mask_id = tokenizer.special.mask
        self._starts_word = tokenizer.starts_word if config.masking.whole_words else None

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return {"masked_lm": masked_lm_head(architecture, tied=self.config.model.tied_output)}

    def corrupt(self, key: Array, row: Batch) -> Batch:
        settings, tokens = self.config.masking, row["tokens"]
        choose_key, corrupt_key = jax.random.split(key)
        maskable = jnp.asarray(self.tokenizer.is_text)[tokens] & (row["segments"] > 0)
        if self._starts_word is None:
            chosen = masking.choose_tokens(choose_key, maskable, settings.rate)
        else:
            starts = jnp.asarray(self._starts_word)[tokens]
            chosen = masking.choose_words(choose_key, maskable, starts, settings.rate)
        inputs = masking.corrupt_tokens(
            corrupt_key,
            tokens,
            chosen,
            mask_id=self._mask_id,
            text_ids=np.flatnonzero(self.tokenizer.is_text),
            mask_share=settings.mask_share,
            random_share=settings.random_share,
        )
        at, counted = masking.positions_of(chosen, masking.most_chosen(len(tokens) - FRAME, settings.rate))
        return row | {"inputs": inputs, "chosen": chosen, "at": at, "counted": counted, "targets": tokens[at]}

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        hidden = model.encoder(batch["inputs"], batch["segments"], at=batch["at"], dropout_keys=dropout_keys)
        losses, right = cross_entropy(model.logits("masked_lm", hidden), batch["targets"])
        return {"loss": Term.of(losses, batch["counted"]), "accuracy": Term.of(right, batch["counted"])}

    def baseline(self, batch: Batch, log_frequencies: Array) -> Term:
        return Term.of(-log_frequencies[batch["targets"]], batch["counted"])

    def head_start(self, log_frequencies: np.ndarray) -> Weights:
        # The model starts out knowing the frequencies, and spends its first steps on context instead.
        return {"heads.masked_lm.bias": jnp.asarray(log_frequencies - log_frequencies.mean())}
