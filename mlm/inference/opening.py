"""From a model at rest to the predictor for its task."""

import dataclasses
import functools
from typing import Any

from mlm.config import default_config
from mlm.config.checks import check
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.generate import Generator
from mlm.models.architecture import HeadSpec
from mlm.tasks.answer.predict import Answerer
from mlm.tasks.base import Task
from mlm.tasks.embed.keywords import check_method
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.predictor import Predictor, Runner
from mlm.tasks.shipped import TASKS, find_task
from mlm.tasks.text_to_text.predict import Rewriter
from mlm.text.readers.examples import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Use:
    """Departures from how a model was trained to be used."""

    task: str = ""  # Any model can `embed`; the other tasks need their head.
    length: int | None = None  # Tokens of an input that are read at once.
    stride: int | None = None  # Tokens from one window's start to the next's.
    prefix: str | None = None
    document_prefix: str | None = None
    max_tokens: int | None = None  # Of an answer or a written text.
    abstains: bool | None = None  # Whether "no answer" is a choice.
    beams: int = 1
    size: int | None = None  # Values of each vector to use.
    method: str = "dense"  # How documents are found...
    passages: bool = False  # ...and whether by more than their start.
    templates: str = ""  # Prompts for zero-shot classes, as `task.templates`.


def task_of(loaded: LoadedModel) -> str:
    """The task that a model was last trained for, or nothing."""
    own = (loaded.heads[head].task for head in loaded.current_heads)
    shipped = (name for name, task in TASKS.items() if task.head in loaded.current_heads)
    return next(filter(None, [*own, *shipped]), "")


def open_predictor(loaded: LoadedModel, use: Use, reading: Reading, precision: str) -> Predictor[Any, Any]:
    name, arch = use.task or task_of(loaded), loaded.architecture
    spec = head_for(loaded, name)
    if use.max_tokens is not None and not 0 < use.max_tokens <= 1_024:
        raise UserError(f"max_tokens={use.max_tokens} must be from 1 to 1,024.")
    changes: dict[str, Any] = {"prefix": use.prefix, "document_prefix": use.document_prefix}
    changes["output_length"] = use.max_tokens
    spec = dataclasses.replace(spec, **{key: value for key, value in changes.items() if value is not None})

    config = default_config()
    config.data.update(reading.settings)
    config.data.length = loaded.usual_length(name, spec) if use.length is None else use.length
    config.task.stride, config.compute.precision = use.stride, precision
    config.task.templates = use.templates
    max_tokens = spec.output_length or config.task.target_length
    config.task.target_length = max(max_tokens, config.task.target_length)
    check(config)
    arch.check_length(config.data.length, "length")

    task = find_task(name)(config, loaded.tokenizer, spec)
    if session := loaded.session(task.head):
        refuse_skipped_prefix(spec)
        predictor = task.predictor(task, session)
    else:
        predictor = _in_jax(loaded, task, precision, beams=use.beams, max_tokens=max_tokens)
    if isinstance(predictor, Answerer):
        predictor.abstains = use.abstains
    if isinstance(predictor, Embedder):
        check_method(use.method)
        predictor.size, predictor.method, predictor.passages = use.size, use.method, use.passages
    return predictor


def refuse_skipped_prefix(spec: HeadSpec | None) -> None:
    if spec and spec.skips_prefix:
        raise UserError(
            "this model leaves its prefixes out of pooling (include_prompt=false), and an ONNX graph pools "
            "all tokens; use the model itself, or export it with --format=hf."
        )


def _in_jax(
    loaded: LoadedModel, task: Task[Any], precision: str, *, beams: int, max_tokens: int
) -> Predictor[Any, Any]:
    predictor = task.predictor(task, runner := Runner.of(task, loaded, precision))
    if isinstance(predictor, Rewriter):
        write = Generator(loaded, runner.compute).generate_ids
        predictor.generate = functools.partial(write, beams=beams, max_tokens=max_tokens)
    return predictor


def head_for(loaded: LoadedModel, task: str) -> HeadSpec:
    known = ", ".join(loaded.heads) or "none"
    if not task:
        raise UserError(
            f"this model has not been fine-tuned for a task (its heads: {known}); "
            "see docs/how-to/finetune.md."
        )
    if (head := find_task(task).head) in loaded.heads:
        loaded.warn_if_stale(head)
        return loaded.heads[head]
    if task != "embed":
        raise UserError(
            f"this model has no {head} head (its heads: {known}); train one with configs/{task}.py."
        )
    loaded.check_pooling_is_known()
    loaded.session(head)  # An export that has no vectors says so before the next line promises them.
    log.info("This model was not trained to embed; a text's vector is the mean of its tokens' states.")
    return MEAN_POOLED
