"""What the trainer needs to know of the data, be that packed text or a task's examples."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

from mlm.config import Config
from mlm.pipeline.batches import Batches
from mlm.pipeline.packing import Rows
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer

MAX_EPOCHS_BY_DEFAULT = 40  # BERT's number.
EPOCHS_FROM_INIT = 3

MaxRows = Callable[[Rows, Sequence[int]], int]
"""Of some ascending numbers of rows like a sample, the largest that should fit one device."""


class DataSource(abc.ABC):
    """The files that a config names: found and fingerprinted, but not yet tokenized."""

    @abc.abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Digests of the `train` and `valid` content, by which a resumed run knows its data."""

    @abc.abstractmethod
    def tokenizer(self, config: Config) -> Tokenizer:
        """The tokenizer that the config names, or else one trained on this data."""

    @abc.abstractmethod
    def check_batch(self, config: Config, mesh: Mesh) -> None:
        """Refuses a batch or a microbatch that cannot be split among the devices."""


class Phase(NamedTuple):
    """A part of the run whose batches have one largest shape."""

    share: float  # Of the steps.
    batches: Batches
    rows: int  # In a batch, over all devices and with any rows of padding.
    sample: Rows  # One row or more, for their shapes.


class Dataset(abc.ABC):
    """The batches of a run, and the defaults that follow from them."""

    unit: ClassVar[str]
    """What `train.batch` and `train.micro_batch` count."""
    uses_best: ClassVar[bool]
    """Whether the work directory stands for its best checkpoint, and not for its newest."""

    phases: list[Phase]
    batches: Batches  # Of the first phase. `batches[step]` is a pure function of the seed and the step.
    sizes: dict[str, int]  # `documents` and `tokens`.
    steps_per_epoch: float
    tokens_per_step: float  # As `train.tokens` counts them.
    valid_rows: int
    caveat: str  # Why the held-out metrics mean little, if they do.
    margin_over_start: float | None = None  # If set, the start is saved too, and stays unless beaten by this.
    folds = 0  # Of cross-validation, each of which trains for as long as the run itself.
    times_kernels = True  # Made-up documents would not tell which attention kernel is fastest.

    def batches_over(self, steps: int) -> Batches:
        """The batches of all phases in turn, for a run of so many `steps`."""
        return self.batches

    def reports(self) -> list[dict[str, object]]:
        """What `prepare --json` prints."""
        return [dict(self.sizes)]

    @abc.abstractmethod
    def describe(self) -> str:
        """Its size and packing, for the log."""

    @abc.abstractmethod
    def usual_steps(self) -> float:
        """The budget where the config sets none."""

    @abc.abstractmethod
    def usual_save_interval(self, steps: int) -> int:
        """Steps between checkpoints where the config does not say."""

    @abc.abstractmethod
    def largest_micro_batch(self, max_rows: MaxRows) -> int:
        """The most `unit`s at a time, over all devices, that should fit."""

    @abc.abstractmethod
    def smaller_micro_batch(self, micro_batch: int) -> int:
        """One of about half the size that the run would accept, or 0."""

    @abc.abstractmethod
    def split(self, micro_batch: int) -> tuple[Self, int]:
        """The data, padded to divide into microbatches of that size, and their number in a batch."""
