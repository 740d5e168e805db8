"""Tokenizing a corpus into a cached token store, in one streaming pass that can be interrupted."""

import collections
import copy
import itertools
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlm.console import Progress, log
from mlm.errors import UserError
from mlm.files import cache_root
from mlm.text.cache import cached, discard, hold, resumably
from mlm.text.corpus import Corpus
from mlm.text.digests import digest_of
from mlm.text.readers.plain import Part
from mlm.text.readers.streams import ReadStats
from mlm.text.store.repeats import RepeatMeter
from mlm.text.store.token_store import Report, StoreWriter, TokenStore
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.base import BATCH_CHARACTERS, CHARACTERS_PER_TEXT
from mlm.text.tokenizers.coverage import check_coverage, unknown_words

HIGH_UNKNOWN_SHARE = 0.01
HIGH_REPEATED_SHARE = 0.2
SECONDS_BETWEEN_CHECKPOINTS = 10.0

# The tokenizer spreads one batch over all cores. A second keeps them busy while Python handles the first.
_BATCHES_AT_ONCE = 2
# It goes up when the same text would give other tokens. A new format of the store leaves old ones usable.
_READING_VERSION = 1


class Bookmark(NamedTuple):
    """The next part to read. A compressed file cannot be entered midway, so its start is read again."""

    file: int
    part: int
    """Counted within the file."""
    stats: ReadStats
    """Of the files before."""


def prepare(corpus: Corpus, tokenizer: Tokenizer) -> TokenStore:
    """The tokens of `corpus`: from the cache while text and tokenizer are unchanged, else made now."""
    fingerprint = corpus.fingerprint
    directory = cache_root() / "stores" / digest_of([_READING_VERSION, fingerprint, tokenizer.fingerprint])
    store = cached(
        directory, lambda: _reuse(directory), lambda: _build(corpus, fingerprint, tokenizer, directory)
    )
    hold(directory, store)  # Shards are opened as they are needed, so pruning must wait.
    check_coverage(unknown_words(tokenizer, store.counts), f"words in {corpus.source}")
    _announce(corpus, store.report)
    return store


def _reuse(directory: Path) -> TokenStore:
    store = TokenStore(directory)
    store.verify()
    log.info(f"Reusing the tokens in {directory}.")
    return store


def _build(corpus: Corpus, fingerprint: str, tokenizer: Tokenizer, directory: Path) -> TokenStore:
    discard(directory)
    log.info(f"Tokenizing {corpus.source} into {directory}.")
    with resumably(directory) as path:
        draft = Draft(path, tokenizer.size)
        for encoded in _encode(_read_batches(corpus, draft.bookmark), tokenizer):
            draft.add(*encoded)
        if draft.writer.tokens == 0:
            shutil.rmtree(path)
            raise UserError(f"{corpus.source} gives no tokens: the tokenizer discards all of its characters.")
        if corpus.fingerprint != fingerprint:
            shutil.rmtree(path)
            raise UserError(f"{corpus.source} changed while it was being read; run again once it is whole.")
        draft.finish(tokenizer.special.unknown)
    return TokenStore(directory)


def _encode(
    batches: Iterable[tuple[list[Part], Bookmark]], tokenizer: Tokenizer
) -> Iterator[tuple[list[Part], Bookmark, np.ndarray, np.ndarray]]:
    """Yields each batch with its ids and their number per part, in order, while later ones are encoded."""

    def encode(batch: list[Part], after: Bookmark) -> tuple[list[Part], Bookmark, np.ndarray, np.ndarray]:
        return batch, after, *tokenizer.encode_batch([part.text for part in batch])

    pending: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        for batch, after in batches:
            pending.append(pool.submit(encode, batch, after))
            if len(pending) > _BATCHES_AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _announce(corpus: Corpus, report: Report) -> None:
    log.info(f"{corpus.source}: {report.describe()}")
    if report.unknown_share >= HIGH_UNKNOWN_SHARE:
        log.warning(
            f"{report.unknown_share:.1%} of the tokens are unknown to the tokenizer. "
            "Check data.encoding, or use a tokenizer trained on this kind of text."
        )
    if report.repeated_share >= HIGH_REPEATED_SHARE:
        log.warning(
            f"{report.repeated_share:.0%} of the text repeats earlier lines. Training on them again "
            "teaches little; consider removing the copies."
        )


def _read_batches(corpus: Corpus, start: Bookmark) -> Iterator[tuple[list[Part], Bookmark]]:
    """Yields batches of about `BATCH_CHARACTERS`, each with the bookmark that follows it."""
    stats = copy.deepcopy(start.stats)
    batch: list[Part] = []
    size = 0
    with Progress("Tokenizing", corpus.size >> 10, done=stats.bytes_read >> 10, unit="KiB") as progress:
        for file in range(start.file, len(corpus.files)):
            before, parts = copy.deepcopy(stats), enumerate(corpus.parts_of(corpus.files[file], stats))
            for number, part in itertools.islice(parts, start.part if file == start.file else 0, None):
                if size >= BATCH_CHARACTERS:
                    yield batch, Bookmark(file, number, before)
                    progress.update(stats.bytes_read >> 10)
                    batch, size = [], 0
                batch.append(part)
                size += len(part.text) + CHARACTERS_PER_TEXT
        yield batch, Bookmark(len(corpus.files), 0, stats)
        progress.update(stats.bytes_read >> 10)


class Draft:
    """Opens at the last checkpoint in `directory`, if there is one. The text goes on from `bookmark`."""

    def __init__(self, directory: Path, vocabulary: int) -> None:
        self.writer, self._repeats = StoreWriter(directory, vocabulary), RepeatMeter()
        self.bookmark = Bookmark(0, 0, ReadStats())
        self._begun, self._awaits_tokens = 0, False
        if kept := self.writer.resume():
            (self._begun, self._awaits_tokens, file, part, stats), repeats = kept
            dropped = collections.Counter(stats["dropped"])
            self.bookmark = Bookmark(file, part, ReadStats(stats["bytes_read"], dropped))
            self._repeats.restore(repeats)
            log.info(f"Going on after the {self.writer.tokens:,} tokens of an interrupted preparation.")
        self._saved_at = time.monotonic()

    def add(self, batch: list[Part], after: Bookmark, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Takes the next parts, their `ids` end to end, and how many each has."""
        full_shards = self.writer.full_shards
        self._repeats.add(part.text for part in batch)
        self.writer.add(ids, self._find_starts(batch, lengths))
        self.bookmark = after
        is_due = time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        if is_due or self.writer.full_shards > full_shards:
            notes = [self._begun, self._awaits_tokens, after.file, after.part, vars(after.stats)]
            self.writer.checkpoint(notes, self._repeats.state())
            self._saved_at = time.monotonic()

    def finish(self, unknown_id: int | None) -> None:
        """Completes the store with its report."""
        writer, stats = self.writer, self.bookmark.stats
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
