"""Reading a corpus in batches, from its start or from where an earlier reading stopped."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mlm.console import Progress
from mlm.text.corpus import Corpus
from mlm.text.readers.parts import Part
from mlm.text.readers.streams import ReadStats
from mlm.text.tokenizers.base import CHARACTERS_PER_TEXT


class Bookmark(NamedTuple):
    """The next part to read. A compressed file cannot be entered midway, so its start is read again."""

    file: int
    part: int
    """Counted within the file."""
    stats: ReadStats
    """Of the files before."""


def read_batches(corpus: Corpus, start: Bookmark, characters: int) -> Iterator[tuple[list[Part], Bookmark]]:
    """Yields batches of about so many `characters`, each with the bookmark that follows it."""
    stats = start.stats.copy()
    batch: list[Part] = []
    size = 0
    with Progress("Tokenizing", corpus.size >> 10, done=stats.bytes_read >> 10, unit="KiB") as progress:
        for file in range(start.file, len(corpus.files)):
            before, parts = stats.copy(), enumerate(corpus.parts_of(corpus.files[file], stats))
            for number, part in itertools.islice(parts, start.part if file == start.file else 0, None):
                if size >= characters:
                    yield batch, Bookmark(file, number, before)
                    progress.update(stats.bytes_read >> 10)
                    batch, size = [], 0
                batch.append(part)
                size += len(part.text) + CHARACTERS_PER_TEXT
        yield batch, Bookmark(len(corpus.files), 0, stats)
        progress.update(stats.bytes_read >> 10)
