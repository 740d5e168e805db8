"""Precision, recall and F1 from counts."""

from typing import NamedTuple


class Counts(NamedTuple):
    right: int
    predicted: int
    gold: int

    def metrics(self, name: str = "") -> dict[str, float]:
        """Those of the three that are defined, marked with the `name` of their class.

        >>> Counts(right=0, predicted=0, gold=3).metrics("PER")
        {'f1/PER': 0.0, 'recall/PER': 0.0}
        """
        fractions = {
            "f1": (2 * self.right, self.predicted + self.gold),
            "precision": (self.right, self.predicted),
            "recall": (self.right, self.gold),
        }
        suffix = f"/{name}" if name else ""
        return {key + suffix: float(part / whole) for key, (part, whole) in fractions.items() if whole}
