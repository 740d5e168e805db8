"""Figures for entities."""

from collections import Counter
from collections.abc import Iterable

from mlm.tasks.classify.metrics import f1_metrics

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
    right, made, wanted = (Counter(x[0] for x in found) for found in (present & guessed, guessed, present))
    metrics = f1_metrics(right.total(), made.total(), wanted.total())
    for kind in sorted(made | wanted):
        metrics |= f1_metrics(right[kind], made[kind], wanted[kind], kind)
    return metrics
