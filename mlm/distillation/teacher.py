"""The model that `teacher` names: what it can teach, and the objective that learns from it."""

import copy
import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mlm.config import (
    TASK_LENGTHS,
    TEACHERS_OBJECTIVE,
    Config,
    check_lengths,
    default_config,
    is_task,
    longest_row,
)
from mlm.console import log
from mlm.distillation.base import Distillation
from mlm.distillation.masked import MaskedDistillation
from mlm.distillation.student import copies_layers, new_student, student_shape
from mlm.distillation.tasks import TaskDistillation
from mlm.errors import UserError
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.opening import task_of
from mlm.models.architecture import HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef, Weights
from mlm.runtime.choices import choose_compute, choose_precision
from mlm.tasks.base import Task
from mlm.tasks.embed.vectors import nearest, normalised
from mlm.tasks.shipped import TASKS
from mlm.text.tokenizers import Tokenizer

TAUGHT = ("masked_lm", "classify", "tag", "answer", "text_to_text", "embed")
NEW_LAYERS_RATE = 1e-3  # Up to TinyBERT's width of 312, and less in proportion beyond it.

_TOKENS_AT_ONCE = 1_024


@dataclasses.dataclass(frozen=True)
class Teacher:
    loaded: LoadedModel
    config: Config  # With what it left to the teacher filled in.

    @classmethod
    def of(cls, config: Config) -> Self | None:
        if not config.teacher:
            if config.objective == TEACHERS_OBJECTIVE or config.distil != default_config().distil:
                raise UserError("distillation needs a model to learn from; add --config.teacher=MODEL.")
            return None
        loaded, config = load_model(config.teacher, on_host=True), copy.deepcopy(config)
        if config.objective == TEACHERS_OBJECTIVE:
            config.objective = task_of(loaded) or "masked_lm"
        teacher = cls(loaded, config)
        teacher._check()
        teacher._fill_in()
        return teacher

    @property
    def head(self) -> str:
        """The one that the student learns to imitate, or nothing."""
        if is_task(self.config):
            return TASKS[self.config.objective].head
        return "masked_lm" if self.config.distil.soft or self.config.distil.hard else ""

    @property
    def heads(self) -> dict[str, HeadSpec]:
        wanted = (self.head, "mask_decoder") if self.head == "masked_lm" else (self.head,)
        return {name: self.loaded.heads[name] for name in wanted if name in self.loaded.heads}

    def _check(self) -> None:
        config, known = self.config, ", ".join(self.loaded.heads) or "none"
        if config.objective not in TAUGHT:
            raise UserError(
                f"objective={config.objective} cannot learn from a teacher; {', '.join(TAUGHT)} can."
            )
        for term in ("next_sentence", "span_boundary"):
            if config.loss[term]:
                raise UserError(f"loss.{term} does not combine with a teacher; set loss.{term}=0.")
        if config.task.sizes:
            raise UserError("a student's vectors are nested as far as its teacher's are; drop task.sizes.")
        if self.head in self.loaded.heads:
            self.loaded.warn_if_stale(self.head)
        elif is_task(config):
            raise UserError(
                f"teacher={config.teacher} has no {self.head} head (its heads: {known}); fine-tune it first "
                f"with configs/{config.objective}.py."
            )
        elif config.distil.soft:
            raise UserError(
                f"soft targets need a teacher with a masked-LM head, and {config.teacher} has none (its "
                f"heads: {known}); set distil.soft=0, or use configs/tinybert.py."
            )

    def _fill_in(self) -> None:
        config, theirs = self.config, self.loaded.architecture
        if config.data.length is None:
            usual = TASK_LENGTHS[config.objective] if is_task(config) else 128
            own = self.heads[self.head].length if is_task(config) else 0
            config.data.length = own or min(usual, self.loaded.known_length)
        check_lengths(config, theirs)
        if not is_task(config) and longest_row(config) > (known := self.loaded.known_length):
            log.warning(f"rows have {longest_row(config)} tokens, and the teacher was trained on {known}.")
        if config.init or config.train.learning_rate is not None or config.optimizer.kind == "adafactor":
            return
        if not copies_layers(ours := student_shape(theirs, config), theirs):
            config.train.learning_rate = round(NEW_LAYERS_RATE * min(1, 312 / ours.width), 6)

    def student(self) -> LoadedModel:
        """The model that `init` names, which must read the same ids, or else a new one."""
        if not self.config.init:
            return new_student(self.loaded, self.config, self.heads)
        student = load_model(self.config.init, on_host=True)
        if at_odds := _difference(student.tokenizer, self.loaded.tokenizer):
            raise UserError(
                f"init={self.config.init} and teacher={self.config.teacher} must share a vocabulary, and "
                f"{at_odds}; drop init to start a student from the teacher."
            )
        return student

    def weights(self, model_def: ModelDef, device: Any) -> Weights:
        """Where products are in bfloat16, matrices are rounded once here, and not in every step."""
        narrows = choose_precision(self.config.compute.precision, device).dtype == jnp.bfloat16
        weights = {name: self.loaded.weights[name] for name in model_def.shapes}
        return weights | {n: x.astype(jnp.bfloat16) for n, x in weights.items() if narrows and ".kernel" in n}

    def _model_def(self, device: Any) -> ModelDef:
        """It runs without dropout, which therefore rules out no kernel."""
        theirs, asked = self.loaded.architecture, self.config.compute
        decoder_layers = theirs.decoder_layers * (self.head == "generate")
        theirs = dataclasses.replace(theirs, attention_dropout=0.0, decoder_layers=decoder_layers)
        compute = choose_compute(theirs, self.config.data.length, device, asked.precision, asked.attention)
        return ModelDef.of(theirs, self.heads, compute)

    def on_text(self, config: Config, device: Any) -> Distillation:
        kind = MaskedDistillation if self.head else Distillation
        return kind(config, self.loaded.tokenizer, self._model_def(device))

    def on_task(self, task: Task[Any], device: Any) -> TaskDistillation:
        own = type(task)(task.config, self.loaded.tokenizer, self.heads[self.head])
        return TaskDistillation(task, own, self._model_def(device))

    def neighbours(self, ids: np.ndarray) -> np.ndarray:
        """[V, candidates]: for each of `ids` that has letters, the nearest such pieces in the token table.

        A word's first piece has first pieces beside it, and any other piece others. The rest have themselves.
        """
        tokenizer, count = self.loaded.tokenizer, self.config.distil.swap_candidates
        table = np.asarray(self.loaded.weights[TOKEN_TABLE])[: tokenizer.size]
        vectors = normalised(table - table.mean(axis=0))
        surfaces = [tokenizer.surface(token) for token in range(tokenizer.size)]
        is_word = tokenizer.is_text & np.array([surface.strip().isalpha() for surface in surfaces])
        is_first = np.array([surface.startswith(" ") for surface in surfaces])
        neighbours = np.repeat(np.arange(tokenizer.size, dtype=np.int32)[:, None], count, axis=1)
        for kind in (np.flatnonzero(is_word & is_first), np.flatnonzero(is_word & ~is_first)):
            wanted = np.intersect1d(kind, ids) if len(kind) > 1 else kind[:0]
            for some in np.split(wanted, range(_TOKENS_AT_ONCE, len(wanted), _TOKENS_AT_ONCE)):
                if len(some):
                    others = nearest(vectors[some], [vectors[kind]], count + 1)[1][:, 1:]  # Not itself.
                    neighbours[some] = kind[others[:, np.arange(count) % others.shape[1]]]
        return neighbours


def _difference(students: Tokenizer, teachers: Tokenizer) -> str:
    if students.size != teachers.size:
        return f"theirs have {students.size:,} and {teachers.size:,} pieces"
    for token in range(students.size):
        if (ours := students.piece(token)) != (theirs := teachers.piece(token)):
            return f"id {token} is {ours!r} to the student and {theirs!r} to the teacher"
    return ""
