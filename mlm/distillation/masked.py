"""DistilBERT (Sanh et al. 2019, section 3): both models see one masked text, and predict its tokens."""

from typing import Any

from jax import Array

from mlm.config import Config
from mlm.distillation.base import Distillation, soft_targets
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.layers import select
from mlm.models.model import Model, ModelDef, Weights
from mlm.objectives.masked_lm import MaskedLM
from mlm.objectives.terms import Batch, Term
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer


class MaskedDistillation(Distillation):
    def __init__(self, config: Config, tokenizer: Tokenizer, teacher: ModelDef) -> None:
        on_outputs = {"soft_loss": config.distil.soft, "masked_loss": config.distil.hard}
        super().__init__(config, tokenizer, teacher, on_outputs)
        self._masked_lm = MaskedLM(config, tokenizer)

    @property
    def alone(self) -> MaskedLM:
        """The same masks, for a model without a teacher."""
        return self._masked_lm.knowing(self.log_frequencies)

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return self.alone.heads(architecture) | super().heads(architecture)

    def head_start(self) -> Weights:
        return self.alone.head_start()

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        return self.alone.corrupt(key, row, rate)

    def output_terms(
        self, models: tuple[Model, Model], states: tuple[Array, Array], batch: Batch, keys: Array | None
    ) -> dict[str, Term]:
        settings, counted = self.config.distil, batch["counted"]
        losses, _, right = models[0].score("masked_lm", select(states[0], batch["at"]), batch["targets"])
        terms = {"masked_loss": Term.of(losses, counted), "accuracy": Term.of(right, counted)}
        if not settings.soft:
            return terms
        at, counted = (None, batch["segments"] > 0) if settings.soft_everywhere else (batch["at"], counted)
        # A table may have rows beyond the tokenizer's, and the two need not have equally many.
        ours, theirs = (
            model.logits("masked_lm", select(hidden, at))[..., : self.tokenizer.size]
            for model, hidden in zip(models, states, strict=True)
        )
        return terms | {"soft_loss": Term.of(soft_targets(ours, theirs, settings.temperature), counted)}

    def baselines(self, batch: Batch, log_frequencies: Array) -> dict[str, Term]:
        return {"masked_loss": self.alone.baselines(batch, log_frequencies)["loss"]}

    def teachers_metrics(self, data: Any, mesh: Mesh, batch: int) -> dict[str, float]:
        if not any(name.startswith("heads.") for name in self.frozen):
            return super().teachers_metrics(data, mesh, batch)
        metrics = self.alone.evaluator(data, self.teacher, mesh, batch)(dict(self.frozen))
        return {"masked_loss": metrics["loss"], "accuracy": metrics["accuracy"]} if metrics else {}
