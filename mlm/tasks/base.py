"""What a task adds to the contract between an objective and the loop."""

import abc
import dataclasses
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import jax.numpy as jnp
from jax import Array

from mlm.config import Config
from mlm.errors import UserError
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.dropout import Dropout, other_keys
from mlm.models.heads import pool_documents
from mlm.models.model import Model
from mlm.objectives.base import Batch, Objective
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import Item
from mlm.text.readers.examples import Reading
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.coverage import check_coverage, unknown_letters

Example = TypeVar("Example")

USUAL_STRIDE = 128  # BERT's, for SQuAD.
_EXAMPLES_CHECKED = 500


def reading_of(config: Config) -> Reading:
    return Reading(**{name: config.data[name] for name in Reading().settings})


class Task(Objective, Generic[Example]):
    """Reads examples, encodes them as items, and says how far the head's outputs are from their labels."""

    head: ClassVar[str]
    trained: tuple[str, ...] = ("heads.", "encoder.")
    other_heads: ClassVar[Mapping[str, HeadSpec]] = {}
    """Trained beside `head`, and not needed to predict."""
    per_token: ClassVar[bool] = False
    """Whether `outputs` are [B, L, ...], and not [B, S, ...] with one for each item."""
    adds_up: ClassVar[bool] = True
    """Whether a batch's loss is the sum of its parts'. If not, `parts` is the objective's to honour."""

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer)
        self.spec, self.parts = spec, 1
        self.framer = Framer(tokenizer, config.data.length)

    @property
    def reading(self) -> Reading:
        """The settings, and behind them how the head's training file was read."""
        return dataclasses.replace(reading_of(self.config), remembered=dict(self.spec.reading))

    @classmethod
    @abc.abstractmethod
    def read(
        cls, source: str, reading: Reading, *, labelled: bool = True, spec: HeadSpec | None = None
    ) -> Iterator[Example]:
        """The examples in a file. `spec` is that of the trained head, if there is one yet."""

    @staticmethod
    @abc.abstractmethod
    def texts(example: Example) -> Sequence[str]:
        """All the text in an example. Those whose first is the same are held out together."""

    @classmethod
    @abc.abstractmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Example]) -> dict:
        """The fields of the `HeadSpec` that follow from the examples and the settings."""

    @abc.abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[list[Item]]:
        """The items of each example, with labels if it has them."""

    def units(self, examples: Sequence[Example]) -> list[list[Item]]:
        """What `train.batch` counts: each window by itself, unless a task needs items to stay together."""
        self.check_coverage(examples)
        return [[item] for items in self.encode(examples) for item in items]

    def check_coverage(self, examples: Sequence[Example]) -> None:
        """Refuses examples of which any one text, such as the target, is mostly the unknown token."""
        sample = random.Random(0).sample(examples, min(len(examples), _EXAMPLES_CHECKED))
        columns = list(zip(*map(self.texts, sample), strict=False))
        for number, texts in enumerate(columns, 1):
            which = f"text {number} of the examples in " * (len(columns) > 1)
            check_coverage(unknown_letters(self.tokenizer, texts), f"letters in {which}data.train")

    def report(self) -> None:
        """Says what encoding has had to leave out."""
        self.framer.report()

    def outputs(self, model: Model, batch: Batch, dropout_keys: Array | None = None) -> Array:
        """The head's output for each token, or if it pools, for each slot."""
        states = model.encoder(
            batch["tokens"],
            batch["segments"],
            types=batch["types"] if model.architecture.token_types > 1 else None,
            positions=self.read_at(batch),
            dropout_keys=dropout_keys,
        )
        return self.read_out(model, states, batch, dropout_keys)

    def read_at(self, batch: Batch) -> Array | None:
        """The positions whose states the head needs, unless it needs all."""
        return batch["first"] if self.spec.pooling == "first" else None

    def read_out(self, model: Model, states: Array, batch: Batch, dropout_keys: Array | None) -> Array:
        if (pooling := self.spec.pooling) in ("mean", "max"):
            states = pool_documents(states, batch["segments"], batch["first"].shape[1], pooling)
        if self.spec.labels:
            states = Dropout(other_keys(dropout_keys))(states, model.architecture.dropout)
        return model.heads[self.head].after_pooling(states, model.token_table)

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return {self.head: self.spec}

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        return row

    def stride_within(self, room: int) -> int:
        """Tokens from one window's start to the next's, where each has at least this `room`."""
        stride = self.config.task.stride or max(1, min(USUAL_STRIDE, room // 2))
        if stride > room:
            raise UserError(
                f"task.stride={stride} would skip text, since a window of {self.framer.length} may have room "
                f"for only {room} of its tokens; lower it, or raise data.length."
            )
        return stride


def in_slot(segments: Array, slots: int) -> Array:
    """[B, S, L]: whether each position belongs to the item in each slot."""
    return segments[:, None] == jnp.arange(1, slots + 1)[:, None]


def all_alike(flags: Iterable[tuple[bool, str]], what: str) -> bool:
    """The one value that all of `flags` have. Each comes with its place, for the message if they differ."""
    first: dict[bool, str] = {}
    for flag, place in flags:
        first.setdefault(flag, place)
    if len(first) > 1:
        raise UserError(f"{first[True]} has {what} and {first[False]} has not; make the examples alike.")
    return True in first
