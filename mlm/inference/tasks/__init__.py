"""Using fine-tuned models: a predictor for each task, over one runner."""

from typing import Any

from mlm.inference.tasks.answer import Answerer, Reply
from mlm.inference.tasks.base import Predictor
from mlm.inference.tasks.classify import Choice, Choices, Classifier, Rating
from mlm.inference.tasks.clip_text import ImageMatcher
from mlm.inference.tasks.embed import Embedder
from mlm.inference.tasks.runner import Run, Runner
from mlm.inference.tasks.tag import Span, Tagger, Tags
from mlm.inference.tasks.text_to_text import Rewriter, Written
from mlm.objectives.tasks import LockedImage, Task

__all__ = [
    "Answerer",
    "Choice",
    "Choices",
    "Embedder",
    "Predictor",
    "Rating",
    "Reply",
    "Rewriter",
    "Runner",
    "Span",
    "Tags",
    "Written",
    "predictor_for",
]

_BY_HEAD: dict[str, type[Predictor[Any, Any]]] = {
    "classify": Classifier,
    "tag": Tagger,
    "answer": Answerer,
    "generate": Rewriter,
    "embed": Embedder,
}


def predictor_for(task: Task[Any], runner: Run) -> Predictor[Any, Any]:
    return (ImageMatcher if isinstance(task, LockedImage) else _BY_HEAD[task.head])(task, runner)
