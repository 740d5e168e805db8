"""A student learns a task from a teacher that was fine-tuned on it (Jiao et al. 2020, section 3.2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm import masking
from mlm.distillation.base import Distillation
from mlm.distillation.losses import soft_cross_entropy, soft_targets
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.layers import select
from mlm.models.model import Model, ModelDef
from mlm.objectives.base import Batch, Term
from mlm.objectives.losses import label_cross_entropy
from mlm.objectives.span_corruption import decode, shifted
from mlm.pipeline.items import UNTAGGED
from mlm.tasks.base import Task, in_slot
from mlm.tasks.embed.objective import NEVER

_ACTIVATIONS: dict[str, Any] = {"": jnp.asarray, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}


class _Outputs(NamedTuple):
    """Every task's are some choices among classes, or else some vectors, perhaps of one number."""

    values: Array  # [..., C]
    counted: Array  # [...]
    gold: Array | None  # A class, or a vector.
    are_logits: bool = True


class TaskDistillation(Distillation):
    def __init__(self, task: Task[Any], teachers_task: Task[Any], teacher: ModelDef) -> None:
        settings = task.config.distil
        on_outputs = {
            "soft_loss": settings.soft,
            "prediction_loss": settings.prediction,
            "label_loss": settings.hard * (task.head != "embed"),
        }
        super().__init__(task.config, task.tokenizer, teacher, on_outputs)
        self.tasks, self.trained = (task, teachers_task), task.trained
        if task.head == "generate":  # No loss on the encoder's layers reaches the decoder.
            self._in_turn = False
        self.neighbours: np.ndarray | None = None
        """[V, candidates]: what each token may be swapped for."""

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return self.tasks[0].heads(architecture) | super().heads(architecture)

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        if self.neighbours is None:
            return row | {"inputs": row["tokens"]}
        settings = self.config.distil
        shares = {"rate": settings.swap_rate, "spared": 1 / (settings.swap_rounds + 1)}
        swapped = masking.swap_tokens(key, row["tokens"], row["segments"], self.neighbours, **shares)
        return row | {"inputs": swapped}

    def output_terms(
        self, models: tuple[Model, Model], states: tuple[Array, Array], batch: Batch, keys: Array | None
    ) -> dict[str, Term]:
        ours = _outputs(self.tasks[0], models[0], states[0], batch, keys)
        theirs = _outputs(self.tasks[1], models[1], states[1], batch, None).values
        values, counted, temperature = ours.values, ours.counted, self.config.distil.temperature

        def distance(wanted: Any) -> Array:
            return jnp.square(values - wanted).sum(axis=-1)

        # TinyBERT's code averages over classes. Over a window or a vocabulary, that would leave no gradient.
        classes = values.shape[-1] if self.tasks[0].head == "classify" else 1
        losses = {
            "soft_loss": lambda: soft_targets(values, theirs, temperature),
            "prediction_loss": lambda: soft_cross_entropy(values, theirs, temperature) / classes,
            "label_loss": lambda: label_cross_entropy(values, jnp.asarray(ours.gold)),
        }
        if not ours.are_logits:
            losses = dict.fromkeys(losses, lambda: distance(theirs))
            scores = _ACTIVATIONS[self.tasks[0].spec.score_activation](values)
            losses["label_loss"] = lambda: jnp.square(scores - jnp.asarray(ours.gold)).sum(axis=-1)
        terms = {name: Term.of(loss(), counted) for name, loss in losses.items() if name in self.loss_weights}
        if ours.are_logits:
            terms["agreement"] = Term.of(values.argmax(axis=-1) == theirs.argmax(axis=-1), counted)
        return terms


def _outputs(task: Task[Any], model: Model, states: Array, batch: Batch, keys: Array | None) -> _Outputs:
    if task.head == "generate":
        targets, segments = batch["targets"], batch["target_segments"]
        before = shifted(targets, segments, task.tokenizer.special.pad)
        hidden = decode(model, states, batch | {"before": before, "input_segments": batch["segments"]}, keys)
        return _Outputs(model.logits("generate", hidden)[..., : task.tokenizer.size], segments > 0, targets)

    values = task.read_out(model, select(states, task.read_at(batch)), batch, keys)
    filled, labels = batch["filled"], batch.get("labels")
    if task.head == "tag":
        return _Outputs(values, batch["tags"] != UNTAGGED, jnp.maximum(batch["tags"], 0))
    if task.head == "answer":  # Its start and its end are each a choice among the window's tokens.
        inside_BS1L = in_slot(batch["segments"], filled.shape[1])[:, :, None]
        logits_BS2L = jnp.where(inside_BS1L, values.swapaxes(1, 2)[:, None], NEVER)
        gold_BS2 = batch["first"][..., None] + batch["span"]
        return _Outputs(logits_BS2L, jnp.broadcast_to(filled[..., None], gold_BS2.shape), gold_BS2)
    if task.spec.multi_label:  # Each label is a choice between no and yes.
        logits = jnp.stack([jnp.zeros_like(values), values], axis=-1)
        gold = None if labels is None else jnp.stack([1 - labels, labels], axis=-1)
        return _Outputs(logits, jnp.broadcast_to(filled[..., None], values.shape), gold)
    if task.head == "embed" or task.spec.outputs == 1:
        return _Outputs(values, filled, None if labels is None else labels[..., None], are_logits=False)
    return _Outputs(values, filled, labels)
