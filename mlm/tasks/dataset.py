"""From a config to a task's examples, those held out of them, and their batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from mlm.config import Config, is_demonstration
from mlm.config.loading import SHIPPED
from mlm.console import log
from mlm.errors import UserError
from mlm.objectives.held_out import TRAINED_ON
from mlm.objectives.text_data import choose_tokenizer
from mlm.pipeline.task_batches import TaskBatches
from mlm.tasks.base import Task, reading_of
from mlm.tasks.clip_text.data import digest_of_captions
from mlm.tasks.clip_text.objective import LockedImage
from mlm.tasks.clip_text.predict import held_out_classes
from mlm.tasks.embed.objective import Embedding
from mlm.tasks.embed.retrieval import is_collection, read_collection
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.held_out import MIN_HELD_OUT, count_different, hold_out, hold_out_as_version_1, without_copies
from mlm.tasks.shipped import TASKS
from mlm.text.readers.examples import Collection, Reading
from mlm.text.readers.image_vectors import VECTOR_FORMATS
from mlm.text.readers.sources import find_files, split_list
from mlm.text.readers.splits import training_files
from mlm.text.readers.tfds import is_tfds
from mlm.text.tokenizers import Tokenizer

SAMPLES = SHIPPED.parent / "data"
MAX_EXAMPLES = 10_000_000  # They are held in memory, at about a kilobyte each.


@dataclasses.dataclass(frozen=True)
class Examples:
    task: type[Task[Any]]
    train: list[Any]
    valid: list[Any] | Collection  # Empty if too few could be spared.
    digests: dict[str, str]
    reading: Reading  # It remembers the columns that were found.
    caveat: str = ""  # Why the held-out figures mean little, if they do.

    @classmethod
    def of(cls, config: Config, read_train: Callable[[str, Reading], Iterator[Any]] | None = None) -> Self:
        """`read_train` reads `data.train` in place of the task's own reader."""
        task, reading = TASKS[config.objective], reading_of(config)
        sources = {part: config.data[part] for part in ("train", "valid")}
        if is_demonstration(config):
            log.info(
                "No examples were named (--config.data.train=FILE), so this is a demonstration on a sample."
            )
            sources = {part: sample_file(config, part) for part in sources}

        def read(source: str, reader: Callable[[str, Reading], Iterator[Any]] | None = None) -> list[Any]:
            stream = (reader or task.read)(source, reading)
            examples = list(itertools.islice(stream, MAX_EXAMPLES + 1))
            if not 0 < len(examples) <= MAX_EXAMPLES:
                found = f"over {MAX_EXAMPLES:,} examples; use a part of them" if examples else "no examples"
                raise UserError(f"{source} holds {found}.")
            return examples

        if "-" in sources.values():
            raise UserError(
                "training reads its examples again when it resumes; save standard input to a file."
            )
        if config.data.version > 1:
            sources["train"] = _training_source(task, **sources)
        train, named = read(sources["train"], read_train), sources["valid"]
        valid: list[Any] | Collection
        if named and task is Embedding and is_collection(named):
            valid = read_collection(named, "dev", reading.encoding)
        else:
            valid = read(named) if named else []
        if task is LockedImage:  # Its vectors may lie in files that no setting names.
            both = {"train": train, "valid": cast(list[Any], valid)}
            digests = {part: digest_of_captions(each) if each else "" for part, each in both.items()}
        else:
            digests = {part: fingerprint(each, reading) if each else "" for part, each in sources.items()}
        train, valid, caveat = _split(task, train, valid, config.data.version)
        if task is LockedImage and valid:  # A fault is better found now.
            held_out_classes(cast(list[Any], valid), reading, config.task.templates)
        return cls(task, train, valid, digests, reading, caveat)

    def fingerprints(self) -> dict[str, str]:
        return self.digests

    def tokenizer(self, config: Config) -> Tokenizer:
        return choose_tokenizer(config, self)

    @property
    def fingerprint(self) -> str:
        return "/".join([self.task.head, *self.digests.values()])

    def documents(self) -> Iterator[str]:
        return (text for example in self.train for text in self.task.texts(example))


def sample_file(config: Config, part: str) -> str:
    return str(next((SAMPLES / config.objective).glob(f"{part}.*")))


def _training_source(task: type[Task[Any]], train: str, valid: str) -> str:
    """`train`, or else a list of its files without those that are held out."""

    def files_of(source: str) -> tuple[Path, ...]:
        if not source or is_tfds(source) or is_collection(source):
            return ()
        return find_files(source, VECTOR_FORMATS if task is LockedImage else ())

    if not (files := files_of(train)) or (kept := training_files(train, files, files_of(valid))) == files:
        return train
    if split_list(listed := ",".join(map(str, kept))) != list(map(str, kept)):
        raise UserError(f"data.train={train} has held-out files, and commas in its paths; remove either.")
    return listed


def _split(
    task: type[Task[Any]], train: list[Any], valid: list[Any] | Collection, version: int
) -> tuple[list[Any], list[Any] | Collection, str]:
    """The examples to train on and to measure on, and the caveat that the figures need, if any."""
    if version == 1:
        return (train, valid, "") if valid else (*hold_out_as_version_1(train, task.texts), "")
    if not valid:
        return *hold_out(train, task.texts), ""
    if (kept := without_copies(train, valid, task.texts)) is None:
        return train, valid, TRAINED_ON
    count = count_different(valid, task.texts)
    few = f"measured on only {count} different example{'s' * (count != 1)}, too few to rely on"
    return kept, valid, few if count < MIN_HELD_OUT else ""


@dataclasses.dataclass(frozen=True)
class TaskData:
    batches: TaskBatches
    sizes: dict[str, int]
    valid_rows: int
    token_ids: np.ndarray  # All that occur in the batches.

    def describe(self) -> str:
        shape, measured = self.batches.usual_shape, f"{self.valid_rows:,}" if self.valid_rows else "none"
        return (
            f"{self.sizes['documents']:,} examples; a batch is packed into {shape.rows} rows of "
            f"{shape.length}, {self.batches.real_share:.0%} real tokens; measuring on {measured}."
        )
