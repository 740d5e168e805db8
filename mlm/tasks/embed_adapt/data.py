"""From raw documents to pseudo-queries: their own sentences, each with a crop of the text around it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from mlm.tasks.embed.keywords import Keywords
from mlm.text.readers.examples import Collection, Document

SECTION_CHARACTERS = 2_000  # A query and its passage come from one section.
CROP_CHARACTERS = 700
QUERIES = 3  # For each crop, which costs far more to encode than they do.
NEIGHBOURS = 4  # Sections that share words go into one batch, as one another's hard negatives.
DROPPED = 0.15  # Of a query's words.
MAX_HELD_OUT = 400

_SENTENCE_CHARACTERS = range(25, 240)
_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f\u0964])|\n\s*\n")
_MINED_AT_ONCE = 10_000  # Mining takes time with the square of this.

Section = tuple[str, ...]
"""Some sentences in a row."""


class Crop(NamedTuple):
    passage: str
    queries: tuple[str, ...]


def sections_of(text: str) -> Iterator[Section]:
    """In order and of about equal size. One sentence alone is halved, to have a query and a passage."""
    sentences = list(_sentences(text))
    if len(sentences) == 1 and len(words := sentences[0].split()) > 5:
        sentences = [" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])]
    ends = np.cumsum([len(each) for each in sentences], dtype=np.int64)
    size = ends[-1] / -(-ends[-1] // SECTION_CHARACTERS) if sentences else 1
    for _, members in itertools.groupby(
        zip(sentences, ends, strict=True), lambda each: (each[1] - 1) // size
    ):
        if len(section := tuple(sentence for sentence, _ in members)) > 1:
            yield section


def _sentences(text: str) -> Iterator[str]:
    """Fragments join what follows, and a very long sentence is cut at spaces."""
    pending = ""
    for part in _END.split(text):
        pending = " ".join([*pending.split(), *part.split()])
        if len(pending) >= _SENTENCE_CHARACTERS.start:
            longest = _SENTENCE_CHARACTERS.stop
            yield from re.findall(rf"\S.{{0,{longest}}}(?= |$)|\S{{1,{longest}}}", pending)
            pending = ""
    yield from [pending] * bool(pending)


def hold_out(sections: Sequence[Section]) -> tuple[list[Section], Collection]:
    """Takes one sentence out of some sections. As a query, it must find the rest of its own among them.

    The choice goes by the text, so every seed is measured alike. No copy of a query stays in any section.
    """
    digests = [xxhash.xxh64_intdigest(" ".join(each).encode()) for each in sections]
    drawn = sorted((digest, row) for row, digest in enumerate(digests))
    # A section of two sentences has no pair left to train on, so those come last, and at most a quarter.
    fit = [each for each in drawn if len(sections[each[1]]) > 2]
    fit += [each for each in drawn if len(sections[each[1]]) == 2][: len(sections) // 4]
    chosen = {sections[row][digest % len(sections[row])]: row for digest, row in fit[:MAX_HELD_OUT]}
    kept = [tuple(sentence for sentence in each if sentence not in chosen) for each in sections]
    queries = [Document(f"query {row}", text) for text, row in chosen.items() if kept[row]]
    documents = [Document(str(row), " ".join(kept[row])) for row in chosen.values() if kept[row]]
    relevance = {query.id: {document.id: 1} for query, document in zip(queries, documents, strict=True)}
    return [each for each in kept if each], Collection(documents, queries, relevance)


def neighbourhoods(sections: Sequence[Section], rng: np.random.Generator) -> Iterator[list[Section]]:
    """Every section once, in groups: one at random, and those that BM25 finds for a sentence of it."""
    for rows in np.array_split(rng.permutation(len(sections)), -(-len(sections) // _MINED_AT_ONCE)):
        some = [sections[row] for row in rows]
        keywords, free = Keywords.of(map(" ".join, some)), np.ones(len(some), bool)
        for first in (row for row in range(len(some)) if free[row]):
            free[first] = False
            scores = np.where(free, keywords.scores(" ".join(some[first][:2])), -1)
            others = np.argpartition(-scores, min(NEIGHBOURS, len(some)) - 1)[: NEIGHBOURS - 1]
            group = [first, *others[free[others]]]
            free[group] = False
            yield [some[row] for row in group]


def crop(section: Section, rng: np.random.Generator) -> Crop:
    """Queries are drawn apart from the crop, so some lie inside it and some do not (Izacard et al. 2022)."""
    count = min(
        max(1, round(len(section) * CROP_CHARACTERS / sum(map(len, section)))), max(1, len(section) - 1)
    )
    start = rng.integers(len(section) - count + 1)
    queries = (section[each] for each in rng.permutation(len(section))[:QUERIES])
    return Crop(" ".join(section[start : start + count]), tuple(_thinned(each, rng) for each in queries))


def _thinned(sentence: str, rng: np.random.Generator) -> str:
    words = sentence.split()
    return " ".join(itertools.compress(words, rng.random(len(words)) >= DROPPED)) or sentence
