"""What the readers of task files yield. Each example's `place` names its file and line, for messages."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlm.text.readers.image_vectors import ImageVector

Label = str | tuple[str, ...] | dict[str, float]
"""As the file has it: one class or number, a list of either, or each class's probability."""

COLUMN_SETTINGS = ("column", "pair_column", "label_column", "negative_column")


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
    remembered: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """How the model's training file was read. Readers add what they find, for the files that follow."""
    on_record: Callable[[Any], None] | None = dataclasses.field(default=None, compare=False)
    """Is shown each record just before it is used."""

    @property
    def settings(self) -> dict[str, str]:
        """The user's values, by name."""
        return {name: value for name, value in vars(self).items() if name not in ("remembered", "on_record")}

    @property
    def columns(self) -> list[str]:
        """Those that are set, and the names that are remembered."""
        by_number = "width" in self.remembered
        values = [getattr(self, each) if by_number else self.get(each) for each in COLUMN_SETTINGS]
        return [name for value in values for name in (value, *value.split(",")) if name]

    @property
    def classes(self) -> list[str]:
        """The names in `labels`, set now or remembered."""
        return [name.strip() for name in self.get("labels").split(",") if name.strip()]

    def get(self, setting: str) -> str:
        """The user's value, or else the remembered one."""
        value = getattr(self, setting)
        return self.remembered.get(setting, value) if value == getattr(Reading, setting) else value


class Labelled(NamedTuple):
    texts: tuple[str, ...]  # One, or a pair.
    label: Label | None = None  # For a model that writes text, the target.
    place: str = ""


class Tagged(NamedTuple):
    text: str  # As it was given, or else the words with a space between them.
    words: list[tuple[int, int]]  # Where each starts and ends in `text`.
    tags: list[str] | None = None  # Entities are in IOB2, if the file's tags have prefixes.
    place: str = ""
    lines: Sequence[int] = ()  # Of the words, where each has its own.

    def place_of(self, word: int) -> str:
        """Where a word stands in the file, for messages."""
        if self.lines:
            return f"{self.place.rpartition(' ')[0]} {self.lines[word]}"
        return f"{self.place}, word {word + 1}"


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
