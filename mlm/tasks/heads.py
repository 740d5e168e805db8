"""Which head a task trains: the one that `init` has, or a new one, and how it is meant to be used."""

import dataclasses
from typing import TYPE_CHECKING, Any

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.task_heads import task_head
from mlm.models.architecture import USAGE, HeadSpec
from mlm.plugins import SHIPPED
from mlm.text.readers.examples import Reading

if TYPE_CHECKING:
    from mlm.tasks.base import Task

_UNNUMBERED = (("labels", ""),)  # The classes were sorted, so their order says nothing of a file's numbers.


def choose_head(
    task: type["Task[Any]"], config: Config, start: LoadedModel, options: dict[str, Any]
) -> tuple[HeadSpec, dict[str, Any]]:
    """The head for these `options`, and those of them that say how it is used."""
    spec = task.kept_head(start, options)
    spec = spec or dataclasses.replace(task.new_head(config, start, options), reading=_UNNUMBERED)
    return spec, {name: options[name] for name in USAGE if name in options}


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
        f"replacing the {name} head's output: it has {_listed(had.labels)}, and the data {_listed(labels)}."
    )
    for part in ("output.embedding", "bias"):
        start.weights.pop(f"heads.{name}.{part}", None)
    outputs = options.get("outputs", len(labels))
    return dataclasses.replace(
        had, outputs=outputs, labels=labels, multi_label=multi_label, reading=_UNNUMBERED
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


def _listed(labels: tuple[str, ...]) -> str:
    return ", ".join(labels[:6]) + (f" and {len(labels) - 6} more" if len(labels) > 6 else "")
