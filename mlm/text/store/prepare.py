"""Tokenizing a corpus into a cached token store, in one streaming pass that can be interrupted."""

import collections
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mlm.console import log
from mlm.errors import UserError
from mlm.files import cache_root
from mlm.text.cache import cached, discard, hold, resumably
from mlm.text.corpus import Corpus
from mlm.text.digests import digest_of
from mlm.text.readers.parts import Part
from mlm.text.store.bookmarks import Bookmark, read_batches
from mlm.text.store.draft import Draft
from mlm.text.store.token_store import Report, TokenStore
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.base import BATCH_CHARACTERS
from mlm.text.tokenizers.coverage import check_coverage, unknown_words

HIGH_UNKNOWN_SHARE = 0.01
HIGH_REPEATED_SHARE = 0.2

# The tokenizer spreads one batch over all cores. A second keeps them busy while Python handles the first.
_BATCHES_AT_ONCE = 2
# It goes up when the same text would give other tokens. A new format of the store leaves old ones usable.
_READING_VERSION = 1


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
        for encoded in _encode(read_batches(corpus, draft.bookmark, BATCH_CHARACTERS), tokenizer):
            draft.add(*encoded)
        if draft.tokens == 0:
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
