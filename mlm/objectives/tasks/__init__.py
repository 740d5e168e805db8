"""Fine-tuning: objectives whose rows are labelled examples, and which corrupt nothing."""

from typing import Any

from mlm.objectives.tasks.answer import Answering
from mlm.objectives.tasks.base import Task
from mlm.objectives.tasks.classify import Classifying
from mlm.objectives.tasks.clip_text import LockedImage
from mlm.objectives.tasks.embed import Embedding
from mlm.objectives.tasks.tag import Tagging
from mlm.objectives.tasks.text_to_text import TextToText

__all__ = ["TASKS", "Answering", "Classifying", "Embedding", "LockedImage", "Tagging", "Task", "TextToText"]

TASKS: dict[str, type[Task[Any]]] = {
    "classify": Classifying,
    "tag": Tagging,
    "answer": Answering,
    "text_to_text": TextToText,
    "embed": Embedding,
    "clip_text": LockedImage,
}
