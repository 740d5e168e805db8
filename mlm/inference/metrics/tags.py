"""Figures for tagged words, and the entities that tags spell."""

import re
from collections import Counter
from collections.abc import Sequence

from mlm.inference.metrics.counts import Counts

ENTITY_TAG = re.compile(r"O|[BI]|[BIES]-.+")


def tagging(gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> dict[str, float]:
    """Accuracy by word; and where the tags mark entities, F1 over those whose type and both ends are right.

    >>> figures = tagging([["B-PER", "I-PER", "O", "B-LOC"]], [["B-PER", "O", "O", "B-LOC"]])
    >>> figures["accuracy"], figures["f1"], figures["f1/LOC"]
    (0.75, 0.5, 1.0)
    """
    pairs = Counter(pair for both in zip(gold, predicted, strict=True) for pair in zip(*both, strict=True))
    if not pairs:
        return {}
    figures = {"accuracy": sum(count for (a, b), count in pairs.items() if a == b) / pairs.total()}
    if not all(ENTITY_TAG.fullmatch(tag) for pair in pairs for tag in pair):
        return figures
    present, guessed = (
        {(*entity, row) for row, tags in enumerate(side) for entity in entities(tags)}
        for side in (gold, predicted)
    )
    by_type = [Counter(entity[0] for entity in found) for found in (present & guessed, guessed, present)]
    figures |= Counts(*(counts.total() for counts in by_type)).figures()
    for kind in sorted({kind for counts in by_type for kind in counts} - {""}):
        figures |= Counts(*(counts[kind] for counts in by_type)).figures(kind)
    return figures


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and end of each entity. As in conlleval, a stray `I-` opens one.

    >>> entities(["B-PER", "I-PER", "O", "I-LOC", "B-LOC"])
    [('PER', 0, 2), ('LOC', 3, 4), ('LOC', 4, 5)]
    """
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        mark, _, kind = tag.partition("-")
        if mark in ("I", "E") and kind == open_kind:
            found[-1] = (kind, found[-1][1], index + 1)
        elif mark in ("B", "I", "E", "S"):
            found.append((kind, index, index + 1))
        open_kind = kind if mark in ("B", "I") else None
    return found
