"""A bounded sample of a corpus that is read once."""

import heapq
import random
from collections.abc import Iterable, Iterator

PASSAGE_CHARACTERS = 1_000


def passages(document: str) -> Iterator[str]:
    """Cuts a document into short passages, before a space where there is one."""
    start = 0
    while start < len(document):
        end = start + PASSAGE_CHARACTERS
        if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
            end = space
        yield document[start:end]
        start = end


def sample_passages(documents: Iterable[str], *, characters: int, seed: int) -> list[str]:
    """Draws up to `characters` of text; every passage has the same chance, wherever it stands."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    held, bar = 0, -1.0
    for document in documents:
        for passage in passages(document):
            if (lot := draw()) > bar and not passage.isspace():
                heapq.heappush(kept, (lot, passage))
                held += len(passage)
                while held > characters:
                    bar, dropped = heapq.heappop(kept)
                    held -= len(dropped)
    return [passage for _, passage in kept]
