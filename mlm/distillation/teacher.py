"""The model that `teacher` names: what it can teach, and the objective that learns from it."""

import abc
import copy
import dataclasses
import functools
import itertools
from typing import Any, cast

import jax.numpy as jnp

from mlm.config import (
    BUDGETS,
    FURTHER_LOSSES,
    TEACHERS_OBJECTIVE,
    Config,
    check_lengths,
    default_config,
    is_demonstration,
    load_config,
    longest_row,
)
from mlm.config.sizes import DEMONSTRATION
from mlm.console import log
from mlm.distillation.base import Distillation
from mlm.distillation.masked import MaskedDistillation
from mlm.distillation.student import copies_layers, describe_inheritance, new_student, student_shape
from mlm.distillation.tasks import TaskDistillation, read_for_student
from mlm.errors import UserError
from mlm.hub.download import is_hub_name
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel, usage_of
from mlm.inference.opening import task_of
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import ModelDef
from mlm.objectives import MaskedLM
from mlm.runtime.choices import choose_compute
from mlm.tasks.base import all_alike
from mlm.tasks.dataset import Examples
from mlm.tasks.heads import with_usage
from mlm.tasks.shipped import TASKS
from mlm.text.tokenizers import Tokenizer
from mlm.workdir.directory import Record

TAUGHT = ("masked_lm", "classify", "tag", "answer", "text_to_text", "embed")
NEW_LAYERS_RATE = 1e-3  # Up to TinyBERT's width of 312, and less in proportion beyond it.


def load_teacher(config: Config) -> "Teacher | None":
    """The teacher that a config names, if any."""
    if not config.teacher:
        if config.objective == TEACHERS_OBJECTIVE or config.distil != default_config().distil:
            raise UserError("distillation needs a model to learn from; add --config.teacher=MODEL.")
        return None
    loaded, config = load_model(config.teacher, on_host=True), copy.deepcopy(config)
    if config.objective == TEACHERS_OBJECTIVE:
        config.objective = task_of(loaded) or "masked_lm"
    if config.objective not in TAUGHT:
        raise UserError(f"objective={config.objective} cannot learn from a teacher; {', '.join(TAUGHT)} can.")
    for term in FURTHER_LOSSES:
        if config.loss[term]:
            raise UserError(f"loss.{term} does not combine with a teacher; set loss.{term}=0.")
    if config.task.sizes:
        raise UserError("a student's vectors are nested as far as its teacher's are; drop task.sizes.")
    return (_OfText if config.objective == "masked_lm" else _OfTask)(loaded, config)


def needs_small_teacher(config: Config) -> bool:
    """Whether this is a demonstration of distillation, for which a teacher is trained first."""
    return config.objective == TEACHERS_OBJECTIVE and not config.teacher and is_demonstration(config)


def small_teacher(config: Config) -> tuple[Config, Config]:
    """Its config and the student's: on text if the student learns masked tokens, and else on a task."""
    log.info("No teacher was named (--config.teacher=MODEL), so a small one is trained first.")
    own, config = load_config("mlm_base" if config.distil.soft else "classify"), copy.deepcopy(config)
    own.compute.update(config.compute)
    if config.distil.soft and all(config.train[name] is None for name in BUDGETS):
        config.train.tokens = DEMONSTRATION.tokens // 10
    else:
        own.train.update({name: config.train[name] for name in BUDGETS})
    return own, config


class Teacher(abc.ABC):
    """Stands in for the class of the objective that it teaches, and has the same methods to make a run."""

    def __init__(self, loaded: LoadedModel, config: Config, heads: list[str], usual_length: int) -> None:
        """Fills in what `config` left to it. The student imitates the first of the `heads`, if any."""
        self.loaded, self.config, theirs = loaded, config, loaded.architecture
        self.heads = {name: loaded.heads[name] for name in heads if name in loaded.heads}
        for name in list(self.heads)[:1]:
            loaded.warn_if_stale(name)
        config.data.length = config.data.length or usual_length
        check_lengths(config, theirs)
        if config.init or config.train.learning_rate is not None or config.optimizer.kind == "adafactor":
            return
        if not copies_layers(ours := student_shape(theirs, config), theirs):
            config.train.learning_rate = round(NEW_LAYERS_RATE * min(1, 312 / ours.width), 6)

    @abc.abstractmethod
    def read_data(self, config: Config, *, dry_run: bool = False) -> Any:
        """As `Objective.read_data`."""

    def changes_since(self, record: Record) -> list[str]:
        """Says so if the teacher is not the one that the recorded run began with."""
        then, name = record.data.get("teacher", {}), self.config.teacher
        if then.get("fingerprint") == self.loaded.fingerprint:
            return []
        pinned = f", then at @{then['commit']}" if then.get("commit") and is_hub_name(name) else ""
        return [f"the teacher's weights are not what they were ({name}{pinned})"]

    def load_start(self, config: Config) -> LoadedModel:
        """The student: the model that `init` names, which must read the same ids, or else a new one."""
        if not config.init:
            student = new_student(self.loaded, config, self.heads)
            log.info(describe_inheritance(student, self.loaded))
            return student
        student = load_model(config.init, on_host=True)
        if at_odds := _difference(student.tokenizer, self.loaded.tokenizer):
            raise UserError(
                f"init={config.init} and teacher={config.teacher} must share a vocabulary, and "
                f"{at_odds}; drop init to start a student from the teacher."
            )
        return student

    def create(self, config: Config, start: LoadedModel, source: Any, device: Any) -> Distillation:
        """The objective that learns from the teacher, and holds its weights."""
        theirs, asked, loaded = self.loaded.architecture, config.compute, self.loaded
        decoder_layers = theirs.decoder_layers * ("generate" in self.heads)
        # It runs without dropout, which therefore rules out no kernel.
        theirs = dataclasses.replace(theirs, attention_dropout=0.0, decoder_layers=decoder_layers)
        compute = choose_compute(theirs, config.data.length, device, asked.precision, asked.attention)
        model_def = ModelDef.of(theirs, self.heads, compute)
        weights = {name: loaded.weights[name] for name in model_def.shapes}
        if compute.dtype == jnp.bfloat16:  # Matrices are rounded once here, and not in every step.
            weights |= {name: x.astype(jnp.bfloat16) for name, x in weights.items() if ".kernel" in name}
        objective = self._objective(config, start, source, model_def).holding(weights)
        objective.identity = {"fingerprint": loaded.fingerprint, "commit": loaded.origin.get("commit")}
        return objective

    @abc.abstractmethod
    def _objective(self, config: Config, start: LoadedModel, source: Any, own: ModelDef) -> Distillation: ...


class _OfText(Teacher):
    def __init__(self, loaded: LoadedModel, config: Config) -> None:
        self._predicts = bool(config.distil.soft or config.distil.hard)
        if config.distil.soft and "masked_lm" not in loaded.heads:
            raise UserError(
                f"soft targets need a teacher with a masked-LM head, and {config.teacher} has none (its "
                f"heads: {', '.join(loaded.heads) or 'none'}); set distil.soft=0, or use configs/tinybert.py."
            )
        heads = ["masked_lm", "mask_decoder"] if self._predicts else []
        super().__init__(loaded, config, heads, min(128, known := loaded.known_length))
        if longest_row(config) > known:
            log.warning(f"rows have {longest_row(config)} tokens, and the teacher was trained on {known}.")

    def read_data(self, config: Config, *, dry_run: bool = False) -> Any:
        return MaskedLM.read_data(config, dry_run=dry_run)

    def _objective(self, config: Config, start: LoadedModel, source: Any, own: ModelDef) -> Distillation:
        return (MaskedDistillation if self._predicts else Distillation)(config, self.loaded.tokenizer, own)


class _OfTask(Teacher):
    def __init__(self, loaded: LoadedModel, config: Config) -> None:
        self._task = task = TASKS[config.objective]
        if task.head not in loaded.heads:
            known = ", ".join(loaded.heads) or "none"
            raise UserError(
                f"teacher={config.teacher} has no {task.head} head (its heads: {known}); fine-tune it first "
                f"with configs/{config.objective}.py."
            )
        super().__init__(
            loaded, config, [task.head], loaded.usual_length(config.objective, loaded.heads[task.head])
        )

    def read_data(self, config: Config, *, dry_run: bool = False) -> Examples:
        return Examples.of(self._task, config, functools.partial(read_for_student, config))

    def _objective(self, config: Config, start: LoadedModel, source: Examples, own: ModelDef) -> Distillation:
        """The student's outputs are the teacher's, in number and in order."""
        task, theirs = self._task, self.heads[self._task.head]
        spec = start.heads.get(task.head)
        if self.loaded.assumes_prefixes and task.head == "embed":
            theirs = _with_students_prefixes(theirs, config, None if start.weights else spec)
        usage = usage_of(theirs)
        options = {"labels": theirs.labels, "multi_label": theirs.multi_label}
        if task.head in ("classify", "generate"):
            usage["pair"] = _are_pairs(source, theirs.pair)
        if task.head == "embed":
            spec = _embedding_head(start, theirs, _vector_size(theirs, own.architecture))
        elif not (spec and options.items() <= vars(spec).items()):
            start.forget_head(task.head)
            spec = task.new_head(config, start, options)
        student = task(config, start.tokenizer, with_usage(spec, usage, config, source.reading))
        return TaskDistillation(student, task(config, self.loaded.tokenizer, theirs), own)


def _with_students_prefixes(theirs: HeadSpec, config: Config, resumed: HeadSpec | None) -> HeadSpec:
    """Prefixes that are only assumed give way to the settings, and to those that a run began with."""
    names, own = ("prefix", "document_prefix"), resumed or theirs
    chosen = {name: getattr(own, name) if config.task[name] is None else config.task[name] for name in names}
    return dataclasses.replace(theirs, **chosen)


def _are_pairs(source: Examples, teachers: bool | None) -> bool:
    examples = itertools.chain(source.train, cast(list[Any], source.valid))
    are_pairs = all_alike(((len(each.texts) == 2, each.place) for each in examples), "a second text")
    if teachers not in (None, are_pairs):
        kinds = "single texts", "pairs"
        raise UserError(f"the teacher reads {kinds[not are_pairs]}, and the examples are {kinds[are_pairs]}.")
    return are_pairs


def _embedding_head(student: LoadedModel, theirs: HeadSpec, size: int) -> HeadSpec:
    if (had := student.heads.get("embed")) and _vector_size(had, student.architecture) == size:
        return dataclasses.replace(had, unit_length=theirs.unit_length)
    student.forget_head("embed")
    outputs = 0 if size == student.architecture.width else size
    return HeadSpec(outputs=outputs, pooling=theirs.pooling, unit_length=theirs.unit_length)


def _vector_size(head: HeadSpec, architecture: Architecture) -> int:
    return head.outputs or head.dense_width or architecture.width


def _difference(students: Tokenizer, teachers: Tokenizer) -> str:
    if students.size != teachers.size:
        return f"theirs have {students.size:,} and {teachers.size:,} pieces"
    for token in range(students.size):
        if (ours := students.piece(token)) != (theirs := teachers.piece(token)):
            return f"id {token} is {ours!r} to the student and {theirs!r} to the teacher"
    return ""
