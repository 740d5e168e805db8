"""What a task adds to the contract between an objective and the loop."""

import copy
import dataclasses
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mlm.config import TASK_LENGTHS, Config
from mlm.config.sizes import continuing_rate, fill, start_plainly
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import Rate
from mlm.models.architecture import USAGE, Architecture, HeadSpec
from mlm.models.dropout import Dropout, other_keys
from mlm.models.heads import pool_documents
from mlm.models.model import WHOLE_TABLE, EmbeddingSubset, Model, ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.evaluation import Measure
from mlm.objectives.terms import Batch
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import Item
from mlm.runtime.mesh import Mesh
from mlm.tasks.classify.data import read_labelled
from mlm.tasks.dataset import Examples, TaskData, reading_of
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.heads import UNNUMBERED, family_head, kept_head, with_usage
from mlm.tasks.predictor import Predictor, Runner
from mlm.text.readers.examples import Reading
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.coverage import check_coverage, unknown_letters

Example = TypeVar("Example")

USUAL_BATCH = 32
USUAL_STRIDE = 128  # BERT's, for SQuAD.
PROBE_RATE = 1e-3  # For a head on a frozen encoder.
_EXAMPLES_CHECKED = 500


class Task(Objective, Generic[Example]):
    """An objective that corrupts nothing: it reads examples, and sets a head's outputs against their labels.

    For a label on a text or a pair, a subclass needs `head`, `head_options`, `targets`, `terms`, `predict`
    and `metrics`. For other examples it also replaces `read`, `texts` and `encode`.
    """

    head: ClassVar[str]
    """The name of the head that it trains."""
    predictor: ClassVar[type[Predictor[Any, Any]]] = Predictor
    trained: tuple[str, ...] = ("heads.", "encoder.")
    other_heads: ClassVar[Mapping[str, HeadSpec]] = {}
    """Trained beside `head`, and not needed to predict."""
    per_token: ClassVar[bool] = False
    """Whether `outputs` are [B, L, ...], and not [B, S, ...] with one for each item."""
    adds_up: ClassVar[bool] = True
    """Whether a batch's loss is the sum of its microbatches'. If not, `terms` must honour `microbatches`."""
    other_formats: ClassVar[tuple[str, ...]] = ()
    """Endings of files that `read` takes, beside those of tables and text."""

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer)
        self.spec, self.microbatches = spec, 1
        self.framer = Framer(tokenizer, config.data.length)

    @property
    def reading(self) -> Reading:
        """The settings, and behind them how the head's training file was read."""
        return dataclasses.replace(reading_of(self.config), remembered=dict(self.spec.reading))

    @classmethod
    def read(
        cls, source: str, reading: Reading, *, labelled: bool = True, spec: HeadSpec | None = None
    ) -> Iterator[Any]:
        """The examples in some files; by default each has `texts`, a `label` and its `place` in the file.

        `spec` is that of the trained head, if there is one yet.
        """
        return read_labelled(source, reading, labelled=labelled, pair=spec.pair if spec else None)

    @staticmethod
    def texts(example: Any) -> Sequence[str]:
        """All the text in an example. Those whose first is the same are held out together."""
        return example.texts

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Example]) -> dict:
        """The fields of the `HeadSpec` that follow from the examples, such as `outputs` or `labels`."""
        raise NotImplementedError(f"{cls.__name__} needs head_options.")

    def targets(self, example: Example) -> Mapping[str, ArrayLike]:
        """An example's label as arrays of a fixed shape. `terms` finds each in the batch as [B, S, ...]."""
        raise NotImplementedError(f"{type(self).__name__} needs targets, or else encode.")

    def encode(self, examples: Sequence[Any]) -> list[list[Item]]:
        """The items of each example, with labels if it has them."""
        items = self.framer.frame_texts([self.texts(example) for example in examples], self.spec.prefix)
        return [
            [item if example.label is None else item._replace(labels=self.targets(example))]
            for example, item in zip(examples, items, strict=True)
        ]

    def predict(self, example: Example, *outputs: np.ndarray) -> Any:
        """The prediction for an example, from the head's `outputs` for each of its items."""
        raise NotImplementedError(f"{type(self).__name__} needs predict.")

    def metrics(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        """Held-out metrics. The first chooses the best checkpoint, and must be higher for a better model."""
        raise NotImplementedError(f"{type(self).__name__} needs metrics.")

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

    def pooled(self, states: Array, batch: Batch) -> Array:
        """The `mean` or `max` of each slot's states. Under any other pooling they are as they should be."""
        if self.spec.pooling not in ("mean", "max"):
            return states
        return pool_documents(states, batch["segments"], batch["first"].shape[1], self.spec.pooling)

    def read_out(self, model: Model, states: Array, batch: Batch, dropout_keys: Array | None) -> Array:
        """Pools the encoder's `states` and applies the head."""
        states = self.pooled(states, batch)
        if self.spec.labels:
            states = Dropout(other_keys(dropout_keys))(states, model.architecture.dropout)
        return model.heads[self.head].after_pooling(states, model.token_table)

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return {self.head: self.spec, **self.other_heads}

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

    # How a run is put together.

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Examples:
        return Examples.of(cls, config)

    @classmethod
    def read_held_out(cls, source: str, reading: Reading, split: str) -> Any:
        """The examples to measure on, if they are of another form than those to train on."""
        return None

    @classmethod
    def digest(cls, source: str, reading: Reading, examples: Sequence[Example]) -> str:
        """A fingerprint of the `examples` that were read from `source`."""
        return fingerprint(source, reading)

    @classmethod
    def configure(cls, config: Config, pretrained: Architecture | None, pretraining_tokens: int) -> None:
        if config.train.long_share:
            raise UserError(
                f"train.long_share belongs to pretraining; objective={config.objective} needs it at 0."
            )
        start_plainly(config)
        length = TASK_LENGTHS.get(config.objective, 512)
        if pretrained and pretrained.learned_positions:
            length = min(length, pretrained.max_length)
        fill(config, {"data.length": length, "train.batch": USUAL_BATCH})
        if config.train.freeze_body:
            fill(config, {"train.learning_rate": PROBE_RATE, "model.dropout": 0.0})
            fill(config, {"model.attention_dropout": 0.0})
        # Few examples need dropout, even where a corpus did not.
        fill(config, {"model.dropout": (pretrained and pretrained.dropout) or 0.1})
        if pretrained:
            fill(config, {"train.learning_rate": cls.usual_rate(config, pretrained, pretraining_tokens)})

    @classmethod
    def usual_rate(cls, config: Config, pretrained: Architecture, pretraining_tokens: int) -> float:
        """The learning rate for fine-tuning a `pretrained` model."""
        return continuing_rate(config, pretrained, pretraining_tokens)

    @classmethod
    def create(cls, config: Config, start: LoadedModel, source: Examples, device: Any) -> Self:
        options = cls.head_options(config, start.tokenizer, source.with_every_label())
        spec = cls.kept_head(start, options)
        spec = spec or dataclasses.replace(cls.new_head(config, start, options), reading=UNNUMBERED)
        usage = {name: options[name] for name in USAGE if name in options}
        return cls(config, start.tokenizer, with_usage(spec, usage, config, source.reading))

    @classmethod
    def kept_head(cls, start: LoadedModel, options: dict[str, Any]) -> HeadSpec | None:
        """The head of `start` to go on with, if it has one for this task."""
        return kept_head(start, cls.head, options)

    @classmethod
    def new_head(cls, config: Config, start: LoadedModel, options: dict[str, Any]) -> HeadSpec:
        """A head like those of the model's family, or else one linear layer with the `options`."""
        plain: dict = {"outputs": len(options.get("labels", ())), "pooling": "" if cls.per_token else "mean"}
        return family_head(start, cls.head, options) or HeadSpec(**plain | options)

    def adopt_heads(self, start: LoadedModel) -> dict[str, HeadSpec]:
        return self.heads(start.architecture)

    def dataset(self, source: Examples, start: LoadedModel, mesh: Mesh) -> TaskData:
        return TaskData(self, source, self.units(source.train), start, mesh)

    def fitted(self, data: TaskData) -> Self:
        return self

    def accumulating(self, microbatches: int) -> tuple[Self, int]:
        if self.adds_up:
            return self, microbatches
        task = copy.copy(self)  # The estimate of memory traces the original, on one microbatch.
        task.microbatches = microbatches
        return task, 1

    def embedding_subset(self, data: TaskData) -> EmbeddingSubset:
        # A subset renumbers the tokens, which a decoder reads too, and a user's task may.
        is_whole = self.config.train.freeze_body or "decoder." in self.trained or self.spec.task
        return WHOLE_TABLE if is_whole else EmbeddingSubset(data.token_ids)

    def evaluator(self, data: TaskData, model_def: ModelDef, mesh: Mesh, batch: int) -> Measure:
        runner = Runner(self, model_def, mesh)
        predictor = self.predictor(self, runner)
        count = {"examples": len(data.valid)} if isinstance(data.valid, list) else {}

        def measure(weights: Weights | None) -> dict[str, float]:
            if weights is None:
                return {}
            with runner.using(weights):
                metrics = predictor.measure(data.valid)
            return metrics | {"score": predictor.score(metrics)} | count

        return measure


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
