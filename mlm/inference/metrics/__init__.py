"""The figures by which tasks are judged, counted as each task's reference scorer counts them.

Each function returns figures by name, as shares rather than percentages. One that is undefined, such as the
precision of a class that was never predicted, is left out.
"""

from mlm.inference.metrics.answers import answering
from mlm.inference.metrics.labels import classification, correlation, multi_label
from mlm.inference.metrics.retrieval import hit_rates, ranking
from mlm.inference.metrics.tags import entity_f1

__all__ = [
    "answering",
    "classification",
    "correlation",
    "entity_f1",
    "hit_rates",
    "multi_label",
    "ranking",
]
