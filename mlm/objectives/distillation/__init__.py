"""Distillation: objectives that set a student against a frozen teacher, on text or on a task's examples."""

from mlm.objectives.distillation.base import PROJECTION, Distillation
from mlm.objectives.distillation.masked import MaskedDistillation
from mlm.objectives.distillation.tasks import TaskDistillation

__all__ = ["PROJECTION", "Distillation", "MaskedDistillation", "TaskDistillation"]
