"""Tokenizing a corpus into a cached token store, in one streaming pass."""

import collections
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlm.console import Progress, log
from mlm.errors import UserError
from mlm.files import atomically, cache_root
from mlm.text.cache import sole_builder
from mlm.text.corpus import Corpus
from mlm.text.digests import digest_of
from mlm.text.parts import Part
from mlm.text.repeats import RepeatMeter
from mlm.text.store import FORMAT_VERSION, Report, TokenStore, write_arrays, write_manifest
from mlm.text.streams import Tally, reading
from mlm.text.tokenizers.base import Tokenizer

HIGH_UNKNOWN_SHARE = 0.01
HIGH_REPEATED_SHARE = 0.2
BATCH_CHARACTERS = 250_000 * min(os.cpu_count() or 1, 64)

# The tokenizer spreads one batch over all cores. A second keeps them busy while Python handles the first.
_BATCHES_AT_ONCE = 2
# A text costs the tokenizer about as much memory as this many characters, however short it is.
_CHARACTERS_PER_TEXT = 32


def prepare(corpus: Corpus, tokenizer: Tokenizer) -> TokenStore:
    """The tokens of `corpus`: from the cache while text and tokenizer are unchanged, else made now."""
    fingerprint = corpus.fingerprint
    directory = cache_root() / "stores" / digest_of([FORMAT_VERSION, fingerprint, tokenizer.fingerprint])
    store = _reuse(directory)
    if store is None:
        with sole_builder(directory):
            store = _reuse(directory) or _build(corpus, fingerprint, tokenizer, directory)
    _announce(corpus, store.report)
    return store


def _reuse(directory: Path) -> TokenStore | None:
    try:
        store = TokenStore(directory)
        store.verify()
    except UserError:
        return None
    log.info(f"Reusing the tokens in {directory}.")
    return store


def _build(corpus: Corpus, fingerprint: str, tokenizer: Tokenizer, directory: Path) -> TokenStore:
    if os.path.lexists(directory):
        log.warning(f"the tokens in {directory} are damaged; preparing them again.")
        shutil.rmtree(directory, ignore_errors=True)
    log.info(f"Tokenizing {corpus.source} into {directory}.")
    tally, repeats = Tally(), RepeatMeter()
    with atomically(directory) as draft:
        draft.mkdir()
        encoded = _encode(_read_batches(corpus, tally, repeats), tokenizer)
        documents, counts = write_arrays(draft, _find_starts(encoded, tally), tokenizer.size)
        tokens = int(counts.sum())
        if tokens == 0:
            raise UserError(f"{corpus.source} gives no tokens: the tokenizer discards all of its characters.")
        if corpus.fingerprint != fingerprint:
            raise UserError(f"{corpus.source} changed while it was being read; run again once it is whole.")
        unknown = 0 if tokenizer.special.unknown is None else int(counts[tokenizer.special.unknown])
        report = Report(
            documents, tokens, unknown / tokens, repeats.share(), dict(tally.dropped), tally.doubts
        )
        write_manifest(draft, report, tokenizer.size)
    return TokenStore(directory)


def _read_batches(corpus: Corpus, tally: Tally, repeats: RepeatMeter) -> Iterator[list[Part]]:
    with reading(Path(corpus.source)):
        total_bytes = sum(path.stat().st_size for path in corpus.files)
    with Progress("Tokenizing", total_bytes >> 10, unit="KiB") as progress:
        for batch in _batches(corpus.parts(tally)):
            repeats.add(part.text for part in batch)
            yield batch
            progress.update(tally.bytes_read >> 10)


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text) + _CHARACTERS_PER_TEXT
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(
    batches: Iterable[list[Part]], tokenizer: Tokenizer
) -> Iterator[tuple[list[Part], np.ndarray, np.ndarray]]:
    """Yields each batch with its ids and their number per part, in order, while later ones are encoded."""

    def encode(batch: list[Part]) -> tuple[list[Part], np.ndarray, np.ndarray]:
        return batch, *tokenizer.encode_batch([part.text for part in batch])

    pending: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > _BATCHES_AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _find_starts(
    encoded: Iterable[tuple[list[Part], np.ndarray, np.ndarray]], tally: Tally
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each batch's ids and the places where documents start. One with no tokens has no start."""
    begun = started = 0
    awaits_tokens = False
    for batch, ids, lengths in encoded:
        starts, position = [], 0
        for part, length in zip(batch, lengths.tolist(), strict=True):
            if not part.continues:
                begun += 1
                awaits_tokens = True
            if awaits_tokens and length:
                starts.append(position)
                awaits_tokens = False
            position += length
        started += len(starts)
        yield ids, np.array(starts, np.int64)
    if begun > started:
        tally.dropped["documents without tokens"] = begun - started


def _announce(corpus: Corpus, report: Report) -> None:
    log.info(f"{corpus.source}: {report.describe()}")
    for doubt in report.doubts:
        log.warning(doubt)
    if report.unknown_share >= HIGH_UNKNOWN_SHARE:
        log.warning(
            f"{report.unknown_share:.1%} of the tokens are unknown to the tokenizer. "
            "Check data.encoding, or use a tokenizer trained on this kind of text."
        )
    if report.repeated_share >= HIGH_REPEATED_SHARE:
        log.warning(
            f"{report.repeated_share:.0%} of the text repeats earlier lines. A model can learn them by "
            "heart, and its loss will look better than it is; consider removing the copies."
        )
