"""New heads for tasks, shaped as the model's family has them so that transformers can load the result."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from mlm.console import log
from mlm.errors import UserError
from mlm.hub.families.bert import BERT
from mlm.hub.fitting import closest_family
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.model import Weights


def task_head(loaded: LoadedModel, name: str, labels: tuple[str, ...] = ()) -> tuple[HeadSpec, Weights]:
    """A new `classify`, `tag` or `answer` head, and those of its weights that need not start at random.

    These are the layers that transformers shares with a head that the model has: BERT's pooler, or the
    transform before ModernBERT's vocabulary. A head that predicts a number has one label.
    """
    fit = closest_family(loaded)
    layouts = fit.family.heads
    layout = layouts.get(name) or BERT.heads[name]
    task = {"id2label": {str(index): label for index, label in enumerate(labels)}, "problem_type": None}
    spec = layout.read({**fit.config, **task}, loaded.architecture)
    sharing = [
        head
        for head in (*loaded.current_heads, *loaded.heads)
        if head in layouts
        and layouts[head].dense == layout.dense
        and _transform(loaded.heads[head]) == _transform(spec)
    ]
    return spec, _copy_transform(loaded.weights, sharing[0], name) if sharing else {}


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
    for name in [name for name in loaded.weights if name.startswith("heads.embed.")]:
        del loaded.weights[name]
    return HeadSpec(outputs=width, pooling=had.pooling, unit_length=True)


def _transform(spec: HeadSpec) -> tuple[int, bool, bool]:
    return spec.dense_width, spec.dense_bias, spec.norm


def _copy_transform(weights: Weights, source: str, target: str) -> Weights:
    return {
        name.replace(source, target, 1): jnp.array(weight)
        for name, weight in weights.items()
        if name.startswith((f"heads.{source}.dense.", f"heads.{source}.norm."))
    }
