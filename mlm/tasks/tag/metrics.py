"""Figures for entities."""

from collections import Counter
from collections.abc import Iterable

from mlm.tasks.counts import Counts

Entities = Iterable[Iterable[tuple[str, int, int]]]
"""For each sentence: each one's type, first word and end."""


def entity_f1(gold: Entities, predicted: Entities) -> dict[str, float]:
    """Over the entities whose type and both ends are right, in all and by type.

    >>> metrics = entity_f1([[("PER", 0, 2), ("LOC", 3, 4)]], [[("PER", 0, 1), ("LOC", 3, 4)]])
    >>> metrics["f1"], metrics["f1/LOC"]
    (0.5, 1.0)
    """
    present, guessed = (
        {(*entity, row) for row, found in enumerate(side) for entity in found} for side in (gold, predicted)
    )
    by_type = [Counter(entity[0] for entity in found) for found in (present & guessed, guessed, present)]
    metrics = Counts(*(counts.total() for counts in by_type)).metrics()
    for kind in sorted({kind for counts in by_type for kind in counts}):
        metrics |= Counts(*(counts[kind] for counts in by_type)).metrics(kind)
    return metrics
