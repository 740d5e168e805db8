"""Figures for one label a text, several, or a number."""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mlm.tasks.label_matching import named_positive


def f1_metrics(right: int, predicted: int, gold: int, name: str = "") -> dict[str, float]:
    """Those of F1, precision and recall that the counts define, marked with the `name` of their class.

    >>> f1_metrics(right=0, predicted=0, gold=3, name="PER")
    {'f1/PER': 0.0, 'recall/PER': 0.0}
    """
    ratios = {"f1": (2 * right, predicted + gold), "precision": (right, predicted), "recall": (right, gold)}
    suffix = f"/{name}" if name else ""
    return {key + suffix: float(part / whole) for key, (part, whole) in ratios.items() if whole}


def classification(gold: ArrayLike, predicted: ArrayLike, names: Sequence[str]) -> dict[str, float]:
    """Scores indices [N] into `names`. With two classes `f1` is the positive one's, else the macro mean.

    >>> metrics = classification([0, 1, 1, 1], [0, 1, 1, 0], ["no", "yes"])
    >>> metrics["accuracy"], metrics["f1"], metrics["precision/no"]
    (0.75, 0.8, 0.5)
    """
    gold, predicted = np.asarray(gold, np.int64), np.asarray(predicted, np.int64)
    if not gold.size:
        return {}
    right, guessed, present = (
        np.bincount(each, minlength=len(names)) for each in (gold[gold == predicted], predicted, gold)
    )
    by_class = _by_class(right, guessed, present, names)
    main = f"f1/{names[positive_class(names)]}" if len(names) == 2 else "macro_f1"
    metrics = {"accuracy": float(right.sum() / gold.size)}
    if main in by_class:
        metrics["f1"] = by_class[main]
    if np.count_nonzero(present) > 1:
        metrics["matthews"] = _matthews(right, guessed, present)
    return metrics | by_class


def multi_label(gold: ArrayLike, predicted: ArrayLike, names: Sequence[str]) -> dict[str, float]:
    """Scores flags [N, C]. `accuracy` is the share of texts with every label right; `f1` is the micro F1."""
    gold, predicted = np.asarray(gold, bool), np.asarray(predicted, bool)
    if not gold.size:
        return {}
    right, guessed, present = ((gold & predicted).sum(axis=0), predicted.sum(axis=0), gold.sum(axis=0))
    return {
        "accuracy": float((gold == predicted).all(axis=1).mean()),
        **f1_metrics(right.sum(), guessed.sum(), present.sum()),
        **_by_class(right, guessed, present, names),
    }


def correlation(gold: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Pearson's and Spearman's, which are undefined if either side is constant or not finite."""
    from scipy.stats import rankdata  # Slow to import, and needed nowhere else.

    both = np.array([gold, predicted], np.float64)
    if not both.size or not np.isfinite(both).all() or not np.ptp(both, axis=1).all():
        return {}
    pairs = {"pearson": both, "spearman": rankdata(both, axis=1)}
    return {name: statistics.correlation(*pair.tolist()) for name, pair in pairs.items()}


def calibration_error(confidences: np.ndarray, are_right: np.ndarray, bins: int = 10) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width (Guo et al. 2017).

    >>> calibration_error(np.array([0.75, 0.75]), np.array([True, False]))
    0.25
    """
    places = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(places, confidences - are_right)).sum() / len(confidences))


def positive_class(names: Sequence[str]) -> int:
    """Of two classes, the one whose name says so, or the greater number; failing that, the last.

    >>> positive_class(["entailment", "not_entailment"]), positive_class(["cat", "dog"])
    (0, 1)
    """
    return 1 if (found := named_positive(names)) is None else found


def _by_class(
    right: np.ndarray, guessed: np.ndarray, present: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """Each class's figures, and the mean F1 of those that occur or are predicted."""
    metrics: dict[str, float] = {}
    for counts_and_name in zip(right, guessed, present, names, strict=True):
        metrics |= f1_metrics(*counts_and_name)
    scores = [value for key, value in metrics.items() if key.startswith("f1/")]
    return {"macro_f1": statistics.fmean(scores), **metrics} if scores else {}


def _matthews(right: np.ndarray, guessed: np.ndarray, present: np.ndarray) -> float:
    """For any number of classes. Always giving one answer scores 0, as it does in GLUE."""
    total = present.sum()
    guessed, present = guessed / total, present / total
    spread = (1 - guessed @ guessed) * (1 - present @ present)
    return float((right.sum() / total - guessed @ present) / np.sqrt(spread)) if spread else 0.0
