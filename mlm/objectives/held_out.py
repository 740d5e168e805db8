"""Which of a corpus's documents are held out, so that no part or copy of one is trained on."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from mlm.console import log
from mlm.errors import UserError
from mlm.pipeline.batches import (
    MAX_HELD_OUT,
    MIN_HELD_OUT_TOKENS,
    EvaluationRows,
    TrainingRows,
    held_out_documents,
)
from mlm.pipeline.packing import PackedRows, runs_of
from mlm.text.store.copies import MAX_COPIED_SHARE, CopyFinder
from mlm.text.tokenizers import Tokenizer

TRAINED_ON = "measured on data that is also trained on"

_none = functools.partial(np.zeros, 0, int)
_TOKENS_AT_ONCE = 1 << 21


@dataclasses.dataclass(frozen=True)
class Source:
    """All the text of a run, or one part of a mixture."""

    name: str
    rows: PackedRows
    valid: EvaluationRows | None = None
    documents: np.ndarray = dataclasses.field(default_factory=_none)  # Those that are not trained on.
    cut_out: np.ndarray = dataclasses.field(default_factory=_none)  # Rows, if no document is held out whole.

    @property
    def held_out(self) -> np.ndarray:
        """The rows that have nothing to train on."""
        return self.training_rows(self.rows, 1.0).held_out

    def training_rows(self, rows: PackedRows, share: float) -> TrainingRows:
        """`rows` are those of this text at any length."""
        empty = np.union1d(rows.filled_by(self.documents), rows.overlapping(self.rows, self.cut_out))
        return TrainingRows(rows.without(self.documents).split(empty)[0], empty, share)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Of each id in the text that is trained on."""
        store = self.rows.store
        spans = store.offsets[runs_of(self.documents)].tolist()
        spans += [part[1:] for row in self.cut_out.tolist() for part in self.rows.parts(row)]
        counts = store.counts.copy()
        for start, stop in spans:
            for at in range(start, stop, _TOKENS_AT_ONCE):
                np.subtract.at(counts, store.tokens[at : min(at + _TOKENS_AT_ONCE, stop)], 1)
        return counts


def split_text(
    train: Mapping[str, PackedRows],
    valid: Mapping[str, PackedRows],
    tokens: int,
    tokenizer: Tokenizer,
    version: int,
) -> tuple[list[Source], str]:
    """Each source with about so many `tokens` to measure on, and the caveat that the figures need, if any."""
    sources = [
        Source(name, rows, EvaluationRows.spread_over(valid[name], tokens) if name in valid else None)
        if valid
        else _hold_out(name, rows, tokens, version)
        for name, rows in train.items()
    ]
    if not any(source.valid for source in sources):
        raise UserError("no source in data.train is long enough to hold some out; unset data.alpha.")
    if version == 1:
        return sources, ""
    cleaned = _without_copies(sources, valid, tokenizer)
    measured = sum(source.valid.tokens for source in sources if source.valid)
    if cleaned is None:
        return sources, TRAINED_ON
    if measured < MIN_HELD_OUT_TOKENS:
        return cleaned, f"measured on only {measured:,} tokens, too few to rely on"
    if any(len(source.cut_out) for source in sources):
        return cleaned, "measured on parts of a document whose other parts are trained on"
    return cleaned, ""


def _hold_out(name: str, rows: PackedRows, tokens: int, version: int) -> Source:
    if name and len(rows) < 2:  # One tiny source need not stop a mixture.
        return Source(name, rows)
    if version > 1 and len(rows) > 1 and len(documents := held_out_documents(rows, tokens)):
        if (
            share := np.diff(rows.store.offsets[runs_of(documents)]).sum() / len(rows.store.tokens)
        ) > MAX_HELD_OUT:
            log.info(f"Holding out one whole document, which is {share:.0%} of {name or 'data.train'}.")
        return Source(name, rows, EvaluationRows.of_documents(rows, documents, tokens), documents)
    measured = EvaluationRows.held_out_of(rows, tokens)
    return Source(name, rows, measured, cut_out=measured.indices)


def _without_copies(
    sources: list[Source], valid: Mapping[str, PackedRows], tokenizer: Tokenizer
) -> list[Source] | None:
    """None if hardly any of a source would be left to train on."""
    finder = CopyFinder(tokenizer)
    for rows in valid.values():
        finder.add(rows.store, 0, len(rows.store.offsets) - 1)
    for source in sources:
        for first, stop in runs_of(source.documents).tolist():
            finder.add(source.rows.store, first, stop)
    cleaned, copies = [], 0
    for source in sources:
        store = source.rows.store
        documents = np.union1d(source.documents, finder.find(store))
        if np.diff(store.offsets[runs_of(documents)]).sum() > MAX_COPIED_SHARE * len(store.tokens):
            return None
        copies += len(documents) - len(source.documents)
        cleaned.append(dataclasses.replace(source, documents=documents))
    if copies:
        log.info(f"Not training on {copies:,} documents that are copies of held-out ones.")
    return cleaned
