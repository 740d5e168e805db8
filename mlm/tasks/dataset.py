"""From a config to a task's examples, those held out of them, and their batches."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mlm.config import Config, is_demonstration
from mlm.config.loading import SHIPPED
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture
from mlm.objectives.dataset import (
    EPOCHS_FROM_INIT,
    MAX_EPOCHS_BY_DEFAULT,
    Dataset,
    DataSource,
    MaxRows,
    Phase,
)
from mlm.objectives.held_out import TRAINED_ON
from mlm.objectives.text_data import choose_tokenizer
from mlm.pipeline.items import Item
from mlm.pipeline.task_batches import TaskBatches
from mlm.runtime.choices import length_unit
from mlm.runtime.mesh import Mesh
from mlm.tasks.embed.retrieval import is_collection
from mlm.tasks.held_out import MIN_HELD_OUT, count_different, hold_out, hold_out_as_version_1, without_copies
from mlm.text.readers.examples import Collection, Reading
from mlm.text.readers.sources import find_files, split_list
from mlm.text.readers.splits import training_files
from mlm.text.readers.tfds import is_tfds
from mlm.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from mlm.tasks.base import Task

SAMPLES = SHIPPED.parent / "data"
MAX_EXAMPLES = 10_000_000  # They are held in memory, at about a kilobyte each.
FEWEST_STEPS = 300  # A small set of examples gets more epochs, or a new head would hardly move.
SAVES = 6  # Each is a chance to be the best.

Reader = Callable[[str, Reading], Iterator[Any]]


def reading_of(config: Config) -> Reading:
    """The `data` settings that say how a task's files are read."""
    return Reading(**{name: config.data[name] for name in Reading().settings})


@dataclasses.dataclass(frozen=True)
class Examples(DataSource):
    """A task's examples, in memory."""

    task: type["Task[Any]"]
    train: list[Any]
    valid: list[Any] | Collection  # Empty if too few could be spared.
    digests: dict[str, str]
    reading: Reading  # It remembers the columns that were found.
    caveat: str = ""  # Why the held-out figures mean little, if they do.

    @classmethod
    def of(cls, task: type["Task[Any]"], config: Config, read_train: Reader | None = None) -> Self:
        """Reads the examples and holds some out. `read_train` takes the place of the task's own reader."""
        return cls.whole(task, config, read_train).split(config)

    @classmethod
    def whole(cls, task: type["Task[Any]"], config: Config, read_train: Reader | None = None) -> Self:
        """The examples as the files have them."""
        reading = reading_of(config)
        sources = {part: config.data[part] for part in ("train", "valid")}
        if is_demonstration(config):
            sources = {part: sample_file(config, part) for part in sources}
            log.info(
                "No examples were named (--config.data.train=FILE), so this is a demonstration on a sample."
            )

        def read(source: str, reader: Reader | None = None) -> list[Any]:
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
        valid = (task.read_held_out(named, reading, "dev") or read(named)) if named else []
        digests = {"train": task.digest(sources["train"], reading, train)}
        digests["valid"] = task.digest(named, reading, valid) if named else ""
        return cls(task, train, valid, digests, reading)

    def split(self, config: Config) -> Self:
        """With some held out, or if `data.valid` names them, without their copies."""
        train, valid, caveat = _split(self.task, self.train, self.valid, config.data.version)
        return dataclasses.replace(self, train=train, valid=valid, caveat=caveat)

    def with_every_label(self) -> list[Any]:
        """The examples that decide the head. Without `data.valid`, a rare label may be held out whole."""
        return self.train + (self.valid if isinstance(self.valid, list) and not self.digests["valid"] else [])

    def check_batch(self, config: Config, mesh: Mesh) -> None:
        """Any will do: examples are packed, and rows of padding make up the number."""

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
    """The shipped `train` or `valid` examples of a task."""
    if not (file := next((SAMPLES / config.objective).glob(f"{part}.*"), None)):
        raise UserError(f"objective={config.objective} needs examples; add --config.data.train=FILE.")
    return str(file)


def _training_source(task: type["Task[Any]"], train: str, valid: str) -> str:
    """`train`, or else a list of its files without those that are held out."""

    def files_of(source: str) -> tuple[Path, ...]:
        if not source or is_tfds(source) or is_collection(source):
            return ()
        return find_files(source, task.other_formats)

    if not (files := files_of(train)) or (kept := training_files(train, files, files_of(valid))) == files:
        return train
    if split_list(listed := ",".join(map(str, kept))) != list(map(str, kept)):
        raise UserError(f"data.train={train} has held-out files, and commas in its paths; remove either.")
    return listed


def _split(
    task: type["Task[Any]"], train: list[Any], valid: list[Any] | Collection, version: int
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


class TaskData(Dataset):
    """Encoded examples, packed into rows. `train.batch` counts the examples, not the rows that hold them."""

    unit, uses_best = "examples", True

    def __init__(
        self,
        task: "Task[Any]",
        examples: Examples,
        units: list[list[Item]],
        start: LoadedModel,
        mesh: Mesh,
        also_read_by: Sequence[Architecture] = (),
    ) -> None:
        config, arch, pad = task.config, start.architecture, start.tokenizer.special.pad
        self.valid: Any = examples.valid
        self.caveat, self._batch, self._ways = examples.caveat, config.train.batch, mesh.size
        self.valid_rows = len(self.valid.documents if isinstance(self.valid, Collection) else self.valid)
        task.report()
        if self.valid and isinstance(self.valid, list):
            task.encode(self.valid)  # A label that it cannot take is better found now than after an hour.
            task.report()
        longest = max(len(item.tokens) for items in units for item in items)
        if config.init and longest > (known := start.known_length):
            log.warning(
                f"examples have up to {longest} tokens, and {config.init} was trained on {known} at "
                f"most; --config.data.length={known} may do better."
            )
        unit = length_unit(arch, mesh.device, config.compute.precision, config.compute.attention)
        limits = (reader.max_length for reader in (arch, *also_read_by) if reader.learned_positions)
        lengths = range(unit, min(limits, default=3 * config.data.length) + 1, unit)
        batches = TaskBatches(units, self._batch, config.seed, pad_id=pad, lengths=lengths, width=arch.width)
        self.batches: TaskBatches = batches
        self.phases = [Phase(1, batches, batches.shape.rows, batches.largest())]
        tokens = np.concatenate([item.tokens for items in units for item in items])
        self.token_ids = np.union1d(np.flatnonzero(np.bincount(tokens)), [pad])
        self.sizes = {"documents": len(examples.train), "tokens": len(tokens)}
        self.steps_per_epoch = batches.rows_per_epoch / self._batch
        self.tokens_per_step = len(tokens) / self.steps_per_epoch

    def usual_steps(self) -> float:
        epoch = self.steps_per_epoch
        return max(EPOCHS_FROM_INIT * epoch, min(FEWEST_STEPS, MAX_EPOCHS_BY_DEFAULT * epoch))

    def usual_save_interval(self, steps: int) -> int:
        return -(-steps // SAVES)

    def largest_micro_batch(self, max_rows: MaxRows) -> int:
        rows = self.batches.shape.rows
        fit = max_rows(self.phases[0].sample, range(1, -(-rows // self._ways) + 1))
        return -(-self._batch // -(-rows // (fit * self._ways)))

    def smaller_micro_batch(self, micro_batch: int) -> int:
        return micro_batch // 2

    def split(self, micro_batch: int) -> tuple[Self, int]:
        data, batches = copy.copy(self), copy.copy(self.batches)
        count = min(-(-self._batch // micro_batch), -(-batches.shape.rows // self._ways))
        batches.row_multiple = count * self._ways
        largest = batches.largest()
        data.batches, data.phases = batches, [Phase(1, batches, len(largest["tokens"]), largest)]
        return data, count

    def describe(self) -> str:
        shape, measured = self.batches.usual_shape, f"{self.valid_rows:,}" if self.valid_rows else "none"
        return (
            f"{self.sizes['documents']:,} examples; a batch is packed into {shape.rows} rows of "
            f"{shape.length}, {self.batches.real_share:.0%} real tokens; measuring on {measured}."
        )
