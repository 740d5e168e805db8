"""From raw documents to sections, and their sentences as pseudo-queries."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from mlm.text.readers.examples import Collection, Document

SECTION_CHARACTERS = 2_000
MAX_SECTIONS = 10_000  # A larger corpus is sampled.
MAX_HELD_OUT = 400

_SENTENCE_CHARACTERS = range(25, 240)
_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f\u0964])|\n\s*\n")

Section = tuple[str, ...]
"""Some sentences in a row."""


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


def _digest(section: Section) -> int:
    return xxhash.xxh64_intdigest(" ".join(section).encode())


def sample(sections: Iterator[Section]) -> list[Section]:
    """Each different one, or of a larger corpus those with the least digests, whatever its order."""
    kept: dict[int, Section] = {}
    for section in sections:
        kept[_digest(section)] = section
        if len(kept) == 2 * MAX_SECTIONS:
            kept = dict(sorted(kept.items())[:MAX_SECTIONS])
    return [section for _, section in sorted(kept.items())[:MAX_SECTIONS]]


def hold_out(sections: Sequence[Section]) -> tuple[list[Section], Collection]:
    """Takes one sentence out of some sections. As a query, it must find the rest of its own among them.

    The choice goes by the text, so every seed is measured alike. No copy of a query stays in any section.
    """
    drawn = sorted((_digest(section), row) for row, section in enumerate(sections))
    # A section of two sentences would lose half its text, so those come last, and at most a quarter.
    fit = [each for each in drawn if len(sections[each[1]]) > 2]
    fit += [each for each in drawn if len(sections[each[1]]) == 2][: len(sections) // 4]
    chosen = {sections[row][digest % len(sections[row])]: row for digest, row in fit[:MAX_HELD_OUT]}
    kept = [tuple(sentence for sentence in each if sentence not in chosen) for each in sections]
    queries = [Document(f"query {row}", text) for text, row in chosen.items() if kept[row]]
    documents = [Document(str(row), " ".join(kept[row])) for row in chosen.values() if kept[row]]
    relevance = {query.id: {document.id: 1} for query, document in zip(queries, documents, strict=True)}
    return [each for each in kept if each], Collection(documents, queries, relevance)
