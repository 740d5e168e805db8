"""From a model at rest to the predictor for its task."""

import dataclasses
import functools
from typing import Any

import jax

from mlm.config import default_config
from mlm.config.checks import check
from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.hub.snapshot import Snapshot
from mlm.inference.generate import Generator
from mlm.inference.tasks import Answerer, Embedder, Predictor, Rewriter, Runner, predictor_for
from mlm.models.architecture import HeadSpec
from mlm.models.model import Blueprint
from mlm.objectives.tasks import TASKS, Task
from mlm.objectives.tasks.embed import MEAN_POOLED
from mlm.runtime.choices import choose_compute
from mlm.runtime.mesh import Mesh
from mlm.text.tasks import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Use:
    """Departures from how a model was trained to be used."""

    task: str = ""  # Any model can `embed`; the other tasks need their head.
    length: int | None = None  # Tokens of an input that are read at once.
    stride: int | None = None  # Tokens from one window's start to the next's.
    prefix: str | None = None
    max_tokens: int | None = None  # Of an answer or a written text.
    abstains: bool | None = None  # Whether "no answer" is a choice.
    beams: int = 1
    size: int | None = None  # Values of each vector to use.
    templates: str = ""  # Prompts for zero-shot classes, as `task.templates`.


def task_of(snapshot: Snapshot) -> str:
    """The task that a model was last trained for, or nothing."""
    return next((name for name, task in TASKS.items() if task.head in snapshot.current_heads), "")


def open_predictor(snapshot: Snapshot, use: Use, reading: Reading, precision: str) -> Predictor[Any, Any]:
    name, arch = use.task or task_of(snapshot), snapshot.architecture
    spec = head_for(snapshot, name)
    if use.max_tokens is not None and not 0 < use.max_tokens <= 1_024:
        raise UserError(f"max_tokens={use.max_tokens} must be from 1 to 1,024.")
    changes: dict[str, Any] = {"prefix": use.prefix, "output_length": use.max_tokens}
    spec = dataclasses.replace(spec, **{key: value for key, value in changes.items() if value is not None})

    config = default_config()
    config.data.update(reading.settings)
    config.data.length = snapshot.usual_length(name, spec) if use.length is None else use.length
    config.task.stride, config.compute.precision = use.stride, precision
    config.task.templates = use.templates
    max_tokens = spec.output_length or config.task.target_length
    config.task.target_length = max(max_tokens, config.task.target_length)
    check(config)
    arch.check_length(config.data.length, "length")

    task = TASKS[name](config, snapshot.tokenizer, spec)
    if session := snapshot.session(task.head):
        refuse_skipped_prefix(spec)
        predictor = predictor_for(task, session)
    else:
        predictor = _in_jax(snapshot, task, precision, beams=use.beams, max_tokens=max_tokens)
    if isinstance(predictor, Answerer):
        predictor.abstains = use.abstains
    if isinstance(predictor, Embedder):
        predictor.size = use.size
    return predictor


def refuse_skipped_prefix(spec: HeadSpec | None) -> None:
    if spec and spec.skips_prefix:
        raise UserError(
            "this model leaves its prefixes out of pooling (include_prompt=false), and an ONNX graph pools "
            "all tokens; use the model itself, or export it with --format=hf."
        )


def _in_jax(
    snapshot: Snapshot, task: Task[Any], precision: str, *, beams: int, max_tokens: int
) -> Predictor[Any, Any]:
    arch, mesh = snapshot.architecture, Mesh(jax.local_devices())
    without_dropout = dataclasses.replace(arch, attention_dropout=0.0)  # Which would rule some kernels out.
    attention = "plain" if precision == "float32" else "auto"
    compute = choose_compute(without_dropout, task.framer.length, mesh.device, precision, attention)
    blueprint = Blueprint.of(arch, {task.head: task.spec}, compute)
    weights = mesh.replicate({key: snapshot.weights[key] for key in blueprint.shapes})
    predictor = predictor_for(task, Runner(task, blueprint, mesh, weights))
    if isinstance(predictor, Rewriter):
        write = Generator(snapshot, compute).generate_ids
        predictor.generate = functools.partial(write, beams=beams, max_tokens=max_tokens)
    return predictor


def head_for(snapshot: Snapshot, task: str) -> HeadSpec:
    known = ", ".join(snapshot.heads) or "none"
    if not task:
        raise UserError(
            f"this model has not been fine-tuned for a task (its heads: {known}); see docs/tasks.md."
        )
    if task not in TASKS:
        raise UserError(f"the task {task} is not known; {suggest(task, TASKS)}")
    if (head := TASKS[task].head) in snapshot.heads:
        snapshot.warn_if_stale(head)
        return snapshot.heads[head]
    if task != "embed":
        raise UserError(
            f"this model has no {head} head (its heads: {known}); train one with configs/{task}.py."
        )
    snapshot.check_pooling_is_known()
    snapshot.session(head)  # An export that has no vectors says so before the next line promises them.
    log.info("This model was not trained to embed; a text's vector is the mean of its tokens' states.")
    return MEAN_POOLED
