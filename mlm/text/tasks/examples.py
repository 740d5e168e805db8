"""What the readers of task files yield. Each example's `place` names its file and line, for messages."""

import dataclasses
from typing import NamedTuple

from mlm.text.tasks.image_vectors import ImageVector

Label = str | tuple[str, ...]
"""As the file has it: one class or number, or a list of classes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The `data` settings that say how to read a task's file. An empty one is worked out from the file."""

    column: str = ""  # The text: the first of a pair, the words to tag, the question or the query.
    pair_column: str = ""  # The second text, the passage, the positive or the image vector.
    label_column: str = ""  # The label, the tags, the answers, the target or the score.
    negative_column: str = ""  # Hard negatives: comma-separated columns.
    label_kind: str = "auto"  # Or "single", "multiple" or "number".
    labels: str = ""  # Comma-separated names, in the order in which a file numbers them.
    encoding: str = "utf-8"


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # One, or a pair.
    label: Label | None = None  # For a model that writes text, the target.
    place: str = ""


class Tagged(NamedTuple):
    text: str  # As it was given, or else the words with a space between them.
    words: list[tuple[int, int]]  # Where each starts and ends in `text`.
    tags: list[str] | None = None  # Entities are in IOB2, whatever the file's scheme.
    place: str = ""


class Answer(NamedTuple):
    text: str
    start: int  # In the passage.


class Question(NamedTuple):
    question: str
    passage: str
    answers: tuple[Answer, ...] | None = None  # Empty if the passage has none; None if they are not known.
    id: str = ""
    place: str = ""


class Related(NamedTuple):
    query: str
    positive: str
    negatives: tuple[str, ...] = ()
    score: float | None = None  # How alike the two are, where the file says so.
    place: str = ""


class Captioned(NamedTuple):
    caption: str  # Empty if the image has only a label.
    image: ImageVector
    label: str = ""  # The image's class, as the file has it.
    place: str = ""


class Document(NamedTuple):
    id: str  # The file's own, or else the record's number.
    text: str


@dataclasses.dataclass(frozen=True)
class Collection:
    """A retrieval task, as a BEIR folder holds it."""

    documents: list[Document]
    queries: list[Document]  # Only those that are judged.
    relevance: dict[str, dict[str, int]]  # By the id of the query, then of the document.
