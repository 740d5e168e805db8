"""From a config to its tokenizer and its rows."""

import dataclasses
from typing import Self

import numpy as np

from mlm.config import Config, is_demonstration, scale_of
from mlm.console import log
from mlm.hub.load import find_tokenizer
from mlm.pipeline.batches import EvaluationRows, TrainingBatches
from mlm.pipeline.packing import PackedRows
from mlm.text.corpus import Corpus
from mlm.text.demo import demo_corpus
from mlm.text.prepare import prepare
from mlm.text.tokenizer_cache import trained_tokenizer
from mlm.text.tokenizers import Tokenizer, TokenizerSettings


@dataclasses.dataclass(frozen=True)
class Texts:
    train: Corpus
    valid: Corpus | None

    @classmethod
    def of(cls, config: Config) -> Self:
        if is_demonstration(config):
            log.info(
                "No corpus was named (--config.data.train=FILES), so this is a demonstration: a small model "
                "learns from the English in Python's documentation. Nothing is downloaded."
            )
            return cls(*(Corpus.find(str(path), documents="paragraph") for path in demo_corpus()))
        data = config.data
        options = {"column": data.column, "documents": data.documents, "encoding": data.encoding}
        texts = cls(
            Corpus.find(data.train, **options), Corpus.find(data.valid, **options) if data.valid else None
        )
        if texts.valid and (
            both := {p.resolve() for p in texts.valid.files} & {p.resolve() for p in texts.train.files}
        ):
            log.warning(f"{min(both)} is in both data.train and data.valid, so the held-out loss flatters.")
        return texts

    def fingerprints(self) -> dict[str, str]:
        return {"train": self.train.fingerprint, "valid": self.valid.fingerprint if self.valid else ""}


def choose_tokenizer(config: Config, corpus: Corpus) -> Tokenizer:
    """The tokenizer that `tokenizer.path` names, or else one trained on `corpus`."""
    asked = config.tokenizer
    if asked.path:
        return find_tokenizer(asked.path)
    settings = TokenizerSettings(
        kind=asked.kind,
        size=asked.size or scale_of(config).vocabulary,
        lowercase=asked.lowercase,
        strip_accents=asked.strip_accents,
    )
    return trained_tokenizer(corpus, settings, exact=asked.size is not None)


@dataclasses.dataclass(frozen=True)
class Data:
    rows: PackedRows
    batches: TrainingBatches
    valid: EvaluationRows
    log_frequencies: np.ndarray  # [V], of the training text alone.

    @classmethod
    def of(cls, config: Config, texts: Texts, tokenizer: Tokenizer, vocab_size: int) -> Self:
        def packed(corpus: Corpus) -> PackedRows:
            return PackedRows(prepare(corpus, tokenizer), config.data.length, tokenizer.special)

        rows, held_out = packed(texts.train), None
        counts = rows.store.counts
        if texts.valid is None:
            valid = EvaluationRows.held_out_of(rows, config.data.valid_tokens)
            held_out = valid.indices
            counts = counts - np.bincount(rows.take(held_out)["tokens"].ravel(), minlength=len(counts))
        else:
            valid = EvaluationRows.spread_over(packed(texts.valid), config.data.valid_tokens)
        # Half a count more for each id, so that one the training text lacks is unlikely but not impossible.
        smoothed = np.pad(counts * tokenizer.is_text, (0, vocab_size - len(counts))) + 0.5
        batches = TrainingBatches(rows, config.train.batch, config.seed, held_out)
        return cls(rows, batches, valid, np.log(smoothed / smoothed.sum()).astype(np.float32))

    def describe(self) -> str:
        sample = self.rows.take(EvaluationRows.spread_over(self.rows, 100_000).indices)
        source = "held out of them" if self.valid.rows is self.rows else "of held-out text"
        return (
            f"{len(self.rows):,} rows of {self.rows.length}, {(sample['segments'] > 0).mean():.1%} real "
            f"tokens; measuring on {len(self.valid.indices):,} rows {source}."
        )
