"""Which head a task trains: the one that `init` has, or a new one, and how it is meant to be used."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError, some
from mlm.hub.families.bert import BERT
from mlm.hub.fitting import closest_family
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import USAGE, HeadSpec
from mlm.models.model import Weights
from mlm.plugins import SHIPPED
from mlm.text.readers.examples import Reading

UNNUMBERED = (("labels", ""),)  # The classes were sorted, so their order says nothing of a file's numbers.


def kept_head(start: LoadedModel, name: str, options: dict[str, Any]) -> HeadSpec | None:
    """The head `name` of `start`, with a new output layer unless that fits the labels."""
    had, labels = start.heads.get(name), tuple(options.get("labels", ()))
    shape = {key: value for key, value in options.items() if key not in (*USAGE, "labels", "multi_label")}
    if had and any(getattr(had, key) != value for key, value in shape.items()):
        log.warning(f"replacing the {name} head, which has another shape than the task asks for.")
        start.forget_head(name)
        return None
    multi_label = options.get("multi_label", False)
    if not (had and labels) or (had.multi_label == multi_label and _fit(labels, had.labels)):
        return had
    log.warning(
        f"replacing the {name} head's output: it has {some(had.labels, 6)}, and the data {some(labels, 6)}."
    )
    for part in ("output.embedding", "bias"):
        start.weights.pop(f"heads.{name}.{part}", None)
    outputs = options.get("outputs", len(labels))
    return dataclasses.replace(
        had, outputs=outputs, labels=labels, multi_label=multi_label, reading=UNNUMBERED
    )


def family_head(start: LoadedModel, name: str, options: dict[str, Any]) -> HeadSpec | None:
    """A new head that transformers can load, if it knows the `name`. Shared layers are copied in `start`."""
    if name not in ("classify", "tag", "answer"):
        return None
    spec, inherited = task_head(start, name, options.get("labels", ()))
    start.weights.update(inherited)
    return dataclasses.replace(spec, **{key: value for key, value in options.items() if key not in USAGE})


def with_usage(spec: HeadSpec, usage: dict[str, Any], config: Config, reading: Reading) -> HeadSpec:
    """The head with all that `eval` and `predict` must remember of its training."""
    before = dict(usage.get("reading", spec.reading))
    given = {name: value for name, value in reading.settings.items() if value != getattr(Reading, name)}
    given.pop("encoding", None)  # It is the file's, not the task's.
    # A head that keeps its classes keeps their numbering too.
    numbering = {"labels": before["labels"]} if "labels" in before and spec.labels else {}
    usage = usage | {
        "reading": tuple(sorted((numbering | given | reading.remembered).items())),
        "length": config.data.length,
        "task": "" if config.objective in SHIPPED["objective"] else config.objective,
    }
    if config.task.prefix is not None:
        usage["prefix"] = config.task.prefix
    elif spec.prefix:
        log.info(f"Keeping the model's prefix {spec.prefix!r}; --config.task.prefix= would drop it.")
    if config.task.document_prefix is not None:
        usage["document_prefix"] = config.task.document_prefix
    if spec.pooling and config.task.pooling not in ("auto", spec.pooling):
        if spec.labels:
            log.warning(
                f"with task.pooling={config.task.pooling}, transformers may have no class to export to."
            )
        usage["pooling"] = config.task.pooling
    if config.train.freeze_body and not (spec.outputs or spec.dense_width):
        raise UserError("train.freeze_body leaves nothing to train: this task's head has no weights.")
    return dataclasses.replace(spec, **usage)


def _fit(labels: tuple[str, ...], known: tuple[str, ...]) -> bool:
    """Whether the data's `labels` are among a head's by name, or count through them, or both are a number."""
    if all(map(str.isdecimal, labels)):
        return set(labels) == set(known) or (
            labels == tuple(map(str, range(len(known)))) and not any(map(str.isdecimal, known))
        )
    return len(labels) == len(known) == 1 or {x.casefold() for x in labels} <= {x.casefold() for x in known}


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


def _transform(spec: HeadSpec) -> tuple[int, bool, bool]:
    return spec.dense_width, spec.dense_bias, spec.norm


def _copy_transform(weights: Weights, source: str, target: str) -> Weights:
    return {
        name.replace(source, target, 1): jnp.array(weight)
        for name, weight in weights.items()
        if name.startswith((f"heads.{source}.dense.", f"heads.{source}.norm."))
    }
