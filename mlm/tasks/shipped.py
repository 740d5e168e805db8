"""The shipped tasks."""

from typing import Any

from mlm.tasks.answer.objective import Answering
from mlm.tasks.answer.predict import Answerer
from mlm.tasks.base import Task
from mlm.tasks.classify.objective import Classifying
from mlm.tasks.classify.predict import Classifier
from mlm.tasks.clip_text.objective import LockedImage
from mlm.tasks.clip_text.predict import ImageMatcher
from mlm.tasks.embed.objective import Embedding
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.predictor import Predictor
from mlm.tasks.runner import Run
from mlm.tasks.tag.objective import Tagging
from mlm.tasks.tag.predict import Tagger
from mlm.tasks.text_to_text.objective import TextToText
from mlm.tasks.text_to_text.predict import Rewriter

TASKS: dict[str, type[Task[Any]]] = {
    "classify": Classifying,
    "tag": Tagging,
    "answer": Answering,
    "text_to_text": TextToText,
    "embed": Embedding,
    "clip_text": LockedImage,
}


_BY_HEAD: dict[str, type[Predictor[Any, Any]]] = {
    "classify": Classifier,
    "tag": Tagger,
    "answer": Answerer,
    "generate": Rewriter,
    "embed": Embedder,
}


def predictor_for(task: Task[Any], runner: Run) -> Predictor[Any, Any]:
    return (ImageMatcher if isinstance(task, LockedImage) else _BY_HEAD[task.head])(task, runner)
