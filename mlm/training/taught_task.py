"""Puts together a task that is learnt from a teacher."""

import dataclasses
import functools
import itertools
from typing import Any, cast

from mlm.config import Config
from mlm.distillation.tasks import TaskDistillation
from mlm.distillation.teacher import Teacher
from mlm.distillation.unlabelled import read_for_student
from mlm.errors import UserError
from mlm.hub.contents import usage_of
from mlm.models.architecture import Architecture, HeadSpec
from mlm.optim.embedding_subset import WHOLE_TABLE, EmbeddingSubset
from mlm.pipeline.items import Item
from mlm.tasks.base import all_alike
from mlm.tasks.dataset import Examples
from mlm.training.init import forget_head
from mlm.training.tuning import TaskSetup


class TaughtTaskSetup(TaskSetup):
    teacher: Teacher
    _objective: TaskDistillation

    @staticmethod
    def read(config: Config) -> Examples:  # type: ignore[override]
        return Examples.of(config, functools.partial(read_for_student, config))

    def _choose_heads(self) -> None:
        super()._choose_heads()
        self._objective = self.teacher.on_task(self.task, self.mesh.device)
        self.heads = self._objective.heads(self.start.architecture)
        self._renew_projection(self.heads)

    def _head_and_usage(self) -> tuple[HeadSpec, dict[str, Any]]:
        """Its outputs are the teacher's, in number and in order."""
        name = self.texts.task.head
        had, theirs = self.start.heads.get(name), self.teacher.heads[name]
        if name == "embed":
            return self._embedding_head(had, theirs), usage_of(theirs)
        usage = usage_of(theirs)
        if name in ("classify", "generate"):
            usage["pair"] = self._are_pairs(theirs.pair)
        options = {"labels": theirs.labels, "multi_label": theirs.multi_label}
        if had and options.items() <= vars(had).items():
            return had, usage
        forget_head(self.start, name)
        return self._new_head(options), usage

    def _are_pairs(self, teachers: bool | None) -> bool:
        examples = itertools.chain(self.texts.train, cast(list[Any], self.texts.valid))
        are_pairs = all_alike(((len(each.texts) == 2, each.place) for each in examples), "a second text")
        if teachers not in (None, are_pairs):
            kinds = "single texts", "pairs"
            raise UserError(
                f"the teacher reads {kinds[not are_pairs]}, and the examples are {kinds[are_pairs]}."
            )
        return are_pairs

    def _embedding_head(self, had: HeadSpec | None, theirs: HeadSpec) -> HeadSpec:
        own, size = self.start.architecture, _vector_size(theirs, self.teacher.loaded.architecture)
        if had and _vector_size(had, own) == size:
            return dataclasses.replace(had, unit_length=theirs.unit_length)
        forget_head(self.start, "embed")
        outputs = 0 if size == own.width else size
        return HeadSpec(outputs=outputs, pooling=theirs.pooling, unit_length=theirs.unit_length)

    @functools.cached_property
    def objective(self) -> TaskDistillation:
        objective = self.with_teachers_weights(self._objective)
        if self.config.distil.swap_rate:
            objective.neighbours = self.teacher.neighbours(self.data.token_ids)
        return objective

    def _units(self) -> list[list[Item]]:
        """A student of embeddings is shown each text's vector, and so needs each once, and no pairs."""
        units = super()._units()
        if self.task.head != "embed":
            return units
        return list({item.tokens.tobytes(): [item] for items in units for item in items}.values())

    @property
    def _readers(self) -> list[Architecture]:
        return [self.start.architecture, self.teacher.loaded.architecture]

    def _subset(self) -> EmbeddingSubset:
        return WHOLE_TABLE  # The teacher needs the ids as they are.

    def teachers_metrics(self) -> dict[str, float]:
        objective = self.objective
        return self._evaluation(objective.tasks[1], objective.teacher)(dict(objective.frozen))


def _vector_size(head: HeadSpec, architecture: Architecture) -> int:
    return head.outputs or head.dense_width or architecture.width
