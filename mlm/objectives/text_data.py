"""From a config to its tokenizer and its rows."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from mlm.config import Config, is_demonstration, scale_of
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import find_tokenizer
from mlm.objectives.dataset import DataSource
from mlm.objectives.evaluation import HeldOut, log_frequencies_of
from mlm.objectives.held_out import TRAINED_ON, Source, split_text
from mlm.objectives.packed_text import PackedText
from mlm.pipeline.batches import EvaluationRows, TrainingBatches
from mlm.pipeline.packing import PackedRows, Rows
from mlm.runtime.mesh import Mesh
from mlm.text.corpus import Corpus
from mlm.text.demo import demo_corpus
from mlm.text.digests import digest_of
from mlm.text.mixture import Mixture, read_weights, split_sources
from mlm.text.readers.splits import training_files
from mlm.text.store.prepare import prepare
from mlm.text.tokenizers import Tokenizer, TokenizerSettings
from mlm.text.tokenizers.cache import trained_tokenizer

if TYPE_CHECKING:
    from mlm.objectives.base import Objective

_SAMPLED_AT_A_TIME = 1 << 21  # Tokens.


@dataclasses.dataclass(frozen=True)
class Texts(DataSource):
    """The corpus of a pretraining run."""

    train: Corpus
    valid: Corpus | None
    mixture: Mixture | None = None  # Of `train`.

    @classmethod
    def of(cls, config: Config) -> Self:
        if is_demonstration(config):
            log.info(
                "No corpus was named (--config.data.train=FILES), so this is a demonstration: a small model "
                "learns from the English in Python's documentation. Nothing is downloaded."
            )
            demo_train, demo_valid = (Corpus.find(str(path), documents="paragraph") for path in demo_corpus())
            return cls(demo_train, demo_valid)
        data = config.data
        options = {"column": data.column, "documents": data.documents, "encoding": data.encoding}
        train = Corpus.find(data.train, **options)
        valid = Corpus.find(data.valid, **options) if data.valid else None
        if data.version > 1:
            files = training_files(data.train, train.files, valid.files if valid else ())
            train = dataclasses.replace(train, files=files)
        return cls(train, valid, _mixture_of(config, train))

    def tokenizer(self, config: Config) -> Tokenizer:
        return choose_tokenizer(config, self.mixture or self.train)

    def check_batch(self, config: Config, mesh: Mesh) -> None:
        batch, micro_batch = config.train.batch, config.train.micro_batch
        mesh.check_divides(batch, "train.batch")
        if micro_batch and micro_batch < batch:
            mesh.check_divides(micro_batch, "train.micro_batch")
            if batch % micro_batch:
                raise UserError(f"train.micro_batch={micro_batch} must divide train.batch={batch}.")

    def dataset(self, objective: "Objective", vocab_size: int, ways: int) -> PackedText:
        """Tokenizes the text, through the cache, for batches that are split so many `ways`."""
        return Data.of(objective.config, self, objective, vocab_size, ways)

    def fingerprints(self) -> dict[str, str]:
        """In a mixture, they also cover which source each file belongs to."""

        def of(corpus: Corpus) -> str:
            if not self.mixture:
                return corpus.fingerprint
            return digest_of({name: source.fingerprint for name, source in split_sources(corpus).items()})

        return {"train": of(self.train), "valid": of(self.valid) if self.valid else ""}


def _mixture_of(config: Config, corpus: Corpus) -> Mixture | None:
    """The sources of `corpus`, if the config asks for them to be weighed and there is more than one."""
    data = config.data
    if data.alpha is None and not data.weights:
        return None
    sources = split_sources(corpus)
    weights = read_weights(data.weights, list(sources))
    if len(sources) == 1:
        log.warning(f"all of data.train is the one source {min(sources)}, so there is nothing to weigh.")
        return None
    return Mixture(sources, 1.0 if data.alpha is None else data.alpha, weights)


def choose_tokenizer(config: Config, text: Any) -> Tokenizer:
    """The tokenizer that `tokenizer.path` names, or else one trained on the text."""
    asked = config.tokenizer
    if asked.path:
        return find_tokenizer(asked.path)
    settings = TokenizerSettings(
        kind=asked.kind,
        size=asked.size or scale_of(config).vocabulary,
        lowercase=asked.lowercase,
        strip_accents=asked.strip_accents,
    )
    return trained_tokenizer(text, settings, exact=asked.size is not None)


class Data(PackedText):
    """The rows of each source, less those held out. A source is drawn by its share."""

    def __init__(
        self, objective: "Objective", sources: list[Source], shares: list[float], vocab_size: int, ways: int
    ) -> None:
        self.objective, self.sources, self.shares, self.vocab_size = objective, sources, shares, vocab_size
        super().__init__(objective.config, ways)
        reports = [source.rows.store.report for source in sources]
        self.sizes = {
            "documents": sum(r.documents for r in reports),
            "tokens": sum(r.tokens for r in reports),
        }
        self.steps_per_epoch = self.batches.rows_per_epoch / self.config.train.batch
        self.valid_rows = sum(len(source.valid.indices) for source in sources if source.valid)
        own = [log_frequencies_of(source.counts, objective.tokenizer, vocab_size) for source in sources]
        self.log_frequencies = np.log(sum(share * np.exp(x) for x, share in zip(own, shares, strict=True)))
        """[V], in the training text as it is drawn."""
        # Each source is set against its own frequencies, so that knowing the language is no feat.
        self.held_out = [HeldOut(s.valid, x, s.name) for s, x in zip(sources, own, strict=True) if s.valid]

    @classmethod
    def of(cls, config: Config, texts: Texts, objective: "Objective", vocab_size: int, ways: int = 1) -> Self:
        """Tokenizes the `texts`, and sets held-out text apart."""

        def packed(corpus: Corpus) -> PackedRows:
            return objective.rows(prepare(corpus, objective.tokenizer), config.data.length, corpus.source)

        mixture = texts.mixture
        train, valid = {"": texts.train}, {"": texts.valid} if texts.valid else {}
        if mixture:
            train, valid = dict(mixture.sources), split_sources(texts.valid) if texts.valid else {}
        if unknown := valid.keys() - train.keys():
            raise UserError(
                f"data.valid has the source {min(unknown)}, and data.train has {', '.join(train)}; name the "
                "files alike on both sides, or drop data.valid to hold some of each source out."
            )
        tokens = max(1, config.data.valid_tokens // len(valid or train))
        sources, caveat = split_text(
            {name: packed(corpus) for name, corpus in train.items()},
            {name: packed(corpus) for name, corpus in valid.items()},
            tokens,
            objective.tokenizer,
            config.data.version,
        )
        if texts.valid and texts.train.shared_with(texts.valid):
            caveat = TRAINED_ON
        sizes = {source.name: len(source.rows.store.tokens) for source in sources}
        shares = list(mixture.shares(sizes).values()) if mixture else [1.0]
        data = cls(objective, sources, shares, vocab_size, ways)
        data.caveat = caveat
        return data

    @property
    def rows(self) -> PackedRows:
        """Those of the first source, which without a mixture is all the text."""
        return self.sources[0].rows

    @property
    def batches(self) -> TrainingBatches:
        return cast(TrainingBatches, super().batches)

    def batches_of(self, length: int, batch: int, filler: int = 0) -> TrainingBatches:
        """At any length, rows leave out the same held-out text."""
        parts = []
        for source, share in zip(self.sources, self.shares, strict=True):
            rows, label = source.rows, source.name or "data.train"
            if length != self.config.data.length:
                rows = self.objective.rows(source.rows.store, length, label)
            parts.append(source.training_rows(rows, share))
            if not len(parts[-1]):
                raise UserError(f"{label} is too short for rows of {length}; lower train.long_factor.")
        return TrainingBatches(parts, batch, self.config.seed, filler, self.config.data.version)

    def sample(self, tokens: int) -> Iterator[Rows]:
        """Evenly spaced training rows, some at a time. Each source has its share of `tokens`, if it can."""
        length = self.config.data.length
        for source in self.batches.sources:
            count = min(len(source), math.ceil(source.share * tokens / length))
            indices = source.indices(np.arange(count) * len(source) // count)
            for part in np.array_split(indices, min(count, math.ceil(count * length / _SAMPLED_AT_A_TIME))):
                yield source.rows.take(part)

    def reports(self) -> list[dict[str, object]]:
        return [
            ({"source": source.name} if source.name else {})
            | dataclasses.asdict(source.rows.store.report)
            | {"rows": len(source.rows), "store": str(source.rows.store.directory)}
            for source in self.sources
        ]

    def describe(self) -> str:
        rows, tokens = [source.rows for source in self.sources], self.sizes["tokens"]
        samples = [r.take(EvaluationRows.spread_over(r, 100_000 // len(rows)).indices) for r in rows]
        real = np.average([(sample["segments"] > 0).mean() for sample in samples], weights=self.shares)
        whence = (
            "of held-out text" if self.config.data.valid or not self.config.data.train else "held out of them"
        )
        lines = [
            f"{sum(map(len, rows)):,} rows of {rows[0].length}, {real:.1%} real tokens; measuring on "
            f"{self.valid_rows:,} rows {whence}."
        ]
        lines += [
            f"  {source.name}: {len(source.rows.store.tokens) / tokens:.1%} of the text, drawn {share:.1%}"
            for source, share in zip(self.sources, self.shares, strict=True)
            if source.name
        ]
        return "\n".join(lines)
