"""Fine-tuning. Each task is a folder with its reader, loss, predictor and metrics."""

from mlm.pipeline.items import Item
from mlm.tasks.base import Task
from mlm.tasks.predictor import Predictor

__all__ = ["Item", "Predictor", "Task"]
