"""Locked-image tuning (Zhai et al. 2022): a caption's vector moves to that of its image, which stays put.

The loss is CLIP's (Radford et al. 2021, figure 3), except that copies are never each other's negatives.
In names, Q is the pairs of a batch.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.heads import LARGEST_SCALE, LOG_SCALE, TEMPERATURE
from mlm.models.model import Model, Weights
from mlm.objectives.terms import Batch, Term, cross_entropy
from mlm.pipeline.items import Item
from mlm.tasks.clip_text.data import digest_of_captions, read_captions
from mlm.tasks.clip_text.predict import ImageMatcher, check_width, held_out_classes
from mlm.tasks.dataset import Examples
from mlm.tasks.embed.objective import NEVER, Contrastive, text_digest
from mlm.text.readers.examples import Captioned, Reading
from mlm.text.readers.image_vectors import VECTOR_FORMATS
from mlm.text.tokenizers import Tokenizer


class LockedImage(Contrastive[Captioned]):
    predictor = ImageMatcher
    other_heads: ClassVar[Mapping[str, HeadSpec]] = {"temperature": TEMPERATURE}
    other_formats = VECTOR_FORMATS

    @classmethod
    def read(cls, source: str, reading: Reading, *, labelled: bool = True, **_: Any) -> Iterator[Captioned]:
        if not labelled:
            raise UserError("the task clip_text only measures; for a caption's vector, use `embed`.")
        return read_captions(source, reading)

    @staticmethod
    def texts(example: Captioned) -> Sequence[str]:
        return (example.caption,)

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Captioned]) -> dict:
        if not 1 <= config.task.scale <= LARGEST_SCALE:
            raise UserError(f"task.scale={config.task.scale:g} must start between 1 and {LARGEST_SCALE:g}.")
        if config.task.sizes:
            raise UserError("task.sizes belongs to objective=embed; here the image vectors set the size.")
        if config.train.batch == 1:
            raise UserError("a batch of one caption has nothing to contrast it with; raise train.batch.")
        first = examples[0]
        if bare := next((each for each in examples if not each.caption), None):
            raise UserError(
                f"{bare.place} has no caption to train on; add one, or name their column with "
                "--config.data.column=NAME."
            )
        for what, differs in {
            "caption": any(each.caption != first.caption for each in examples),
            "image vector": any(each.image.digest != first.image.digest for each in examples),
        }.items():
            if not differs:
                raise UserError(f"{first.place} and all that follow have the same {what}; add others.")
        return {"outputs": first.image.width}

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Examples:
        examples = super().read_data(config)
        if examples.valid:  # A fault is better found now.
            held_out_classes(cast(list, examples.valid), examples.reading, config.task.templates)
        return examples

    @classmethod
    def digest(cls, source: str, reading: Reading, examples: Sequence[Captioned]) -> str:
        return digest_of_captions(examples)  # Their vectors may lie in files that no setting names.

    @classmethod
    def kept_head(cls, start: LoadedModel, options: dict) -> HeadSpec:
        return projection_head(start, options["outputs"])

    def head_start(self) -> Weights:
        return {LOG_SCALE: jnp.full(1, math.log(self.config.task.scale))}

    def encode(self, examples: Sequence[Captioned]) -> list[list[Item]]:
        check_width(examples[0], self.spec.outputs)
        items = self.framer.frame_texts([[each.caption] for each in examples], self.spec.prefix)
        labels: Iterator[dict[str, Any]] = (
            {"image": each.image, "picture": np.uint32(each.image.digest >> 32), "text": text_digest(item)}
            for each, item in zip(examples, items, strict=True)
        )
        return [[item._replace(labels=each)] for item, each in zip(items, labels, strict=True)]

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        slots = batch | {"caption": self._outputs_in_parts(model, batch, dropout_keys)}
        order = jnp.argsort(~batch["filled"].ravel())[: self.config.train.batch]
        captions_QD, images_QD, texts, pictures, filled = (
            jax.lax.collapse(slots[name], 0, 2)[order]
            for name in ("caption", "image", "text", "picture", "filled")
        )
        scale = model.heads["temperature"].scale()
        scores_QQ = scale * jnp.matmul(captions_QD, images_QD.T, precision=jax.lax.Precision.HIGHEST)
        rivals_QQ = filled[:, None] & filled & ~_belong_together(texts, pictures)
        losses, right = symmetric_loss(scores_QQ, rivals_QQ)
        return {
            "loss": Term.of(losses, filled),
            "accuracy": Term.of(right, filled),
            "temperature": Term(1 / scale, jnp.float32(1)),
        }


def projection_head(loaded: LoadedModel, width: int) -> HeadSpec:
    """An `embed` head that ends in a linear map to `width` values: the model's own, or a new one.

    A new one pools as the old one did, whose weights it takes out of `loaded`.
    """
    had = loaded.heads.get("embed", HeadSpec(outputs=0, pooling="mean"))
    if had.outputs == width:
        # Captions are all of one kind, and are compared by their cosine.
        usage: dict[str, Any] = {"document_prefix": "", "include_prompt": True, "similarity": "cosine"}
        return dataclasses.replace(had, unit_length=True, **usage)
    if "temperature" in loaded.heads:
        raise UserError(
            f"the image vectors have {width:,} values, but init was trained for ones of {had.outputs:,}; use "
            "the same image model, or start from the encoder that init was made from."
        )
    if had.outputs or had.dense_width:
        log.warning(f"replacing the embed head's dense layer with a projection to {width:,} values.")
    loaded.forget_head("embed")
    return HeadSpec(outputs=width, pooling=had.pooling, unit_length=True)


def symmetric_loss(scores: Array, rivals: Array) -> tuple[Array, Array]:
    """Each caption must pick its image, and each image its caption, from among its `rivals`.

    Both are [Q, Q], captions by images, with the pairs on the diagonal. Returns each pair's loss and share
    of right picks, both [Q] and the mean of the two ways.

    >>> losses, _ = symmetric_loss(jnp.zeros((2, 2)), jnp.ones((2, 2), bool))
    >>> round(float(losses[0]), 4)
    0.6931
    """
    own = jnp.arange(len(scores))
    scores = jnp.where(rivals | (own[:, None] == own), scores, NEVER)
    (by_caption, found), (by_image, named) = cross_entropy(scores, own), cross_entropy(scores.T, own)
    return (by_caption + by_image) / 2, (found.astype(jnp.float32) + named) / 2


def _belong_together(texts: Array, pictures: Array) -> Array:
    """[Q, Q]: whether a caption and an image, or copies of them, are a pair anywhere in the batch."""
    text, picture = ((digests[:, None] == digests).argmax(axis=1) for digests in (texts, pictures))
    are_paired = jnp.zeros((len(texts), len(texts)), bool).at[text, picture].set(True)
    return are_paired[text][:, picture]
