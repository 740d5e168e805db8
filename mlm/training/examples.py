"""From a config to a task's examples, those held out of them, and their batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import xxhash

from mlm.config import Config, is_demonstration
from mlm.config.loading import SHIPPED
from mlm.console import log
from mlm.errors import UserError
from mlm.inference.tasks.clip_text import held_out_classes
from mlm.objectives.tasks import TASKS, Embedding, LockedImage, Task
from mlm.objectives.tasks.base import reading_of
from mlm.pipeline.task_batches import TaskBatches
from mlm.text.tasks import (
    Captioned,
    Collection,
    digest_of_captions,
    fingerprint,
    is_collection,
    read_collection,
)
from mlm.text.tokenizers import Tokenizer
from mlm.training.data import choose_tokenizer

SAMPLES = SHIPPED.parent / "data"
MOST_EXAMPLES = 10_000_000  # They are held in memory, at about a kilobyte each.
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2_000


@dataclasses.dataclass(frozen=True)
class Examples:
    task: type[Task[Any]]
    train: list[Any]
    valid: list[Any] | Collection
    digests: dict[str, str]

    @classmethod
    def of(cls, config: Config, read_train: Callable[[str], Iterator[Any]] | None = None) -> Self:
        """`read_train` reads `data.train` in place of the task's own reader."""
        task, reading = TASKS[config.objective], reading_of(config)
        sources = {part: config.data[part] for part in ("train", "valid")}
        if is_demonstration(config):
            log.info(
                "No examples were named (--config.data.train=FILE), so this is a demonstration on a sample."
            )
            sources = {part: sample_file(config, part) for part in sources}

        def read(source: str, reader: Callable[[str], Iterator[Any]] | None = None) -> list[Any]:
            stream = reader(source) if reader else task.read(source, reading)
            examples = list(itertools.islice(stream, MOST_EXAMPLES + 1))
            if not 0 < len(examples) <= MOST_EXAMPLES:
                found = f"over {MOST_EXAMPLES:,} examples; use a part of them" if examples else "no examples"
                raise UserError(f"{source} holds {found}.")
            return examples

        if "-" in sources.values():
            raise UserError(
                "training reads its examples again when it resumes; save standard input to a file."
            )
        train, valid = read(sources["train"], read_train), sources["valid"]
        if task is LockedImage:
            return cls._of_captions(config, train, read(valid) if valid else [])
        digests = {part: fingerprint(source, reading) if source else "" for part, source in sources.items()}
        if not valid:
            return cls(task, *_hold_out(task, train), digests)
        if task is Embedding and is_collection(valid):
            return cls(task, train, read_collection(valid, "dev", reading.encoding), digests)
        return cls(task, train, read(valid), digests)

    @classmethod
    def _of_captions(cls, config: Config, train: list[Captioned], valid: list[Captioned]) -> Self:
        """Their vectors may lie in files that no setting names, so the digests are of what was read."""
        digests = {"train": digest_of_captions(train), "valid": digest_of_captions(valid) if valid else ""}
        if not valid:
            train, valid = _hold_out(LockedImage, train)
        held_out_classes(valid, reading_of(config), config.task.templates)  # A fault is better found now.
        return cls(LockedImage, train, valid, digests)

    def __post_init__(self) -> None:
        if self.digests["train"] == self.digests["valid"]:
            log.warning("data.valid is the same as data.train, so the held-out figures flatter.")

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


def _hold_out(task: type[Task[Any]], examples: list[Any]) -> tuple[list[Any], list[Any]]:
    """Draws by the text alone, so that every seed is measured on the same examples, and on no copies."""
    wanted = min(int(HELD_OUT_SHARE * len(examples)) + 1, MOST_HELD_OUT)
    for count in (1, None):  # By the first text, unless too many share one; then by all of them.
        lots = [_lot(task, each, count) for each in examples]
        last = sorted(lots)[wanted - 1]
        if sum(lot <= last for lot in lots) <= 2 * wanted:
            break
    if last == max(lots):
        raise UserError(
            f"data.train has too few different examples to hold some out ({len(set(lots))}); add more, or "
            "name held-out ones with --config.data.valid=FILE."
        )
    train = [example for example, lot in zip(examples, lots, strict=True) if lot > last]
    valid = [example for example, lot in zip(examples, lots, strict=True) if lot <= last]
    log.info(f"Holding out {len(valid):,} of the {len(examples):,} examples, since data.valid names none.")
    return train, valid


def _lot(task: type[Task[Any]], example: Any, texts: int | None) -> int:
    if isinstance(example, Captioned):  # An image goes with all its captions.
        return example.image.digest
    return xxhash.xxh64_intdigest("\n".join(task.texts(example)[:texts]).encode(errors="replace"))


@dataclasses.dataclass(frozen=True)
class TaskData:
    batches: TaskBatches
    sizes: dict[str, int]
    valid_rows: int
    token_ids: np.ndarray  # All that occur in the batches.

    def describe(self) -> str:
        shape = self.batches.usual_shape
        return (
            f"{self.sizes['documents']:,} examples; a batch is packed into {shape.rows} rows of "
            f"{shape.length}, {self.batches.real_share:.0%} real tokens; measuring on {self.valid_rows:,}."
        )
