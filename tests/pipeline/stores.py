"""Token stores made straight from ids."""

import numpy as np

from mlm.text.store import Report, TokenStore
from mlm.text.store_writer import StoreWriter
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


def numbered(lengths):
    """Documents in which every token is another id, from 5 up."""
    return np.split(np.arange(5, 5 + sum(lengths)), np.cumsum(lengths)[:-1])


def segments_in(rows):
    for tokens, segments in zip(rows["tokens"], rows["segments"], strict=True):
        yield from (tokens[segments == number].tolist() for number in range(1, segments.max() + 1))
