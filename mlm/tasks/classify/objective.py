"""One label, several, or a number, for a text or a pair."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import optax
from jax import Array

from mlm.config import Config
from mlm.models.model import Model
from mlm.objectives.terms import Batch, Term, label_cross_entropy
from mlm.pipeline.items import Item
from mlm.tasks.base import Task, all_alike
from mlm.tasks.classify.predict import Classifier
from mlm.tasks.dataset import reading_of
from mlm.tasks.labels import Labels
from mlm.text.readers.examples import Labelled
from mlm.text.tokenizers import Tokenizer


class Classifying(Task[Labelled]):
    head = "classify"
    predictor = Classifier

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Labelled]) -> dict:
        labels = Labels.found_in(examples, reading_of(config))
        return {
            "labels": labels.names,
            "multi_label": labels.kind == "multiple",
            "score_activation": "",  # The losses are on the logits, whatever `init` put after them.
            "pair": all_alike(((len(each.texts) == 2, each.place) for each in examples), "a second text"),
        }

    @functools.cached_property
    def labels(self) -> Labels:
        kind = "multiple" if self.spec.multi_label else "number" if self.spec.outputs == 1 else "single"
        return Labels(kind, self.spec.labels).renamed(self.reading)

    def encode(self, examples: Sequence[Labelled]) -> list[list[Item]]:
        items = self.framer.frame_texts([example.texts for example in examples], self.spec.prefix)
        if examples[0].label is None:
            return [[item] for item in items]
        labels = self.labels.encode(examples, self.reading)
        return [[item._replace(labels={"labels": label})] for item, label in zip(items, labels, strict=True)]

    def losses(self, logits: Array, labels: Array) -> Array:
        """For each example: cross-entropy, its mean over several labels, or the squared error."""
        if self.labels.kind == "number":
            return jnp.square(logits[..., 0] - labels)
        if self.labels.kind == "multiple":
            return optax.sigmoid_binary_cross_entropy(logits, labels).mean(axis=-1)
        return label_cross_entropy(logits, labels)

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        losses = self.losses(self.outputs(model, batch, dropout_keys), batch["labels"])
        return {"loss": Term.of(losses, batch["filled"])}
