"""Token stores made straight from ids."""

import numpy as np

from mlm.files import read_json, write_json
from mlm.text.store.token_store import (
    MANIFEST,
    OFFSETS,
    SHARD_TOKENS,
    Report,
    StoreWriter,
    TokenStore,
    shard_paths,
)
from mlm.text.tokenizers import SpecialIds
from tests import toy_run

SPECIAL = SpecialIds(pad=0, unknown=1, start=2, end=3, mask=4)


def store_of(documents):
    ids, directory = np.concatenate(documents), toy_run.scratch()
    starts, vocabulary = np.cumsum([0, *map(len, documents[:-1])]), int(ids.max()) + 1
    writer = StoreWriter(directory, vocabulary)
    writer.add(ids, starts)
    writer.finish(Report(len(documents), len(ids), 0, 0, {}))
    return TokenStore(directory)


def huge_store(tokens, documents):
    """Equal documents in sparse files, all zeros but for the last thousand tokens, which count up from 5."""
    directory = store_of([np.arange(5, 1005)]).directory
    shards = shard_paths(directory, tokens, SHARD_TOKENS)
    for number, path in enumerate(shards):
        with path.open("wb") as file:
            file.truncate(2 * min(SHARD_TOKENS, tokens - number * SHARD_TOKENS))
    np.memmap(shards[-1], "<u2")[-1000:] = np.arange(5, 1005)
    (np.arange(documents + 1, dtype="<i8") * (tokens // documents)).tofile(directory / OFFSETS)
    manifest = read_json(directory / MANIFEST)
    manifest["report"] |= {"tokens": tokens, "documents": documents}
    write_json(directory / MANIFEST, manifest)
    return TokenStore(directory)


def numbered(lengths):
    """Documents in which every token is another id, from 5 up."""
    return np.split(np.arange(5, 5 + sum(lengths)), np.cumsum(lengths)[:-1])


def segments_in(rows):
    for tokens, segments in zip(rows["tokens"], rows["segments"], strict=True):
        yield from (tokens[segments == number].tolist() for number in range(1, segments.max() + 1))
