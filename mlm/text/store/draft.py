"""A store in the making, with all else that must outlive the process for the work to go on."""

import collections
import time
from pathlib import Path

import numpy as np

from mlm.console import log
from mlm.text.readers.parts import Part
from mlm.text.readers.streams import ReadStats
from mlm.text.store.bookmarks import Bookmark
from mlm.text.store.repeats import RepeatMeter
from mlm.text.store.token_store import Report
from mlm.text.store.writer import StoreWriter

SECONDS_BETWEEN_CHECKPOINTS = 10.0


class Draft:
    """Opens at the last checkpoint in `directory`, if there is one. The text goes on from `bookmark`."""

    def __init__(self, directory: Path, vocabulary: int) -> None:
        self._writer, self._repeats = StoreWriter(directory, vocabulary), RepeatMeter()
        self.bookmark = Bookmark(0, 0, ReadStats())
        self._begun, self._awaits_tokens = 0, False
        if kept := self._writer.resume():
            (self._begun, self._awaits_tokens, file, part, stats), repeats = kept
            self.bookmark = Bookmark(
                file, part, ReadStats(stats["bytes_read"], collections.Counter(stats["dropped"]))
            )
            self._repeats.restore(repeats)
            log.info(f"Going on after the {self.tokens:,} tokens of an interrupted preparation.")
        self._saved_at = time.monotonic()

    @property
    def tokens(self) -> int:
        """How many are written so far."""
        return self._writer.tokens

    def add(self, batch: list[Part], after: Bookmark, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Takes the next parts, their `ids` end to end, and how many each has."""
        full_shards = self._writer.full_shards
        self._repeats.add(part.text for part in batch)
        self._writer.add(ids, self._find_starts(batch, lengths))
        self.bookmark = after
        is_due = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        if is_due or self._writer.full_shards > full_shards:
            notes = [self._begun, self._awaits_tokens, after.file, after.part, vars(after.stats)]
            self._writer.checkpoint(notes, self._repeats.state())
            self._saved_at = time.monotonic()

    def finish(self, unknown_id: int | None) -> None:
        """Completes the store with its report."""
        writer, stats = self._writer, self.bookmark.stats
        dropped = dict(stats.dropped)
        if self._begun > writer.documents:
            dropped["documents without tokens"] = self._begun - writer.documents
        unknown = 0 if unknown_id is None else int(writer.counts[unknown_id])
        shares = unknown / writer.tokens, self._repeats.share()
        writer.finish(Report(writer.documents, writer.tokens, *shares, dropped))

    def _find_starts(self, batch: list[Part], lengths: np.ndarray) -> np.ndarray:
        """The places among the batch's ids where documents start. One with no tokens has no start."""
        starts, position = [], 0
        for part, length in zip(batch, lengths.tolist(), strict=True):
            if not part.continues:
                self._begun += 1
                self._awaits_tokens = True
            if self._awaits_tokens and length:
                starts.append(position)
                self._awaits_tokens = False
            position += length
        return np.array(starts, np.int64)
