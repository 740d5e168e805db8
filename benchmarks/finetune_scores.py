"""The reference scorers by which `benchmarks.finetune` judges both sides."""

from collections.abc import Sequence
from typing import Any


def score(kind: str, names: Sequence[str], gold: Sequence[Any], predicted: Sequence[Any]) -> dict[str, float]:
    """Classes and tags are indices into `names`. The peer is timed, so it imports only its own scorer."""
    if kind == "number":
        from scipy import stats

        return {
            "spearman": float(stats.spearmanr(gold, predicted).statistic),
            "pearson": float(stats.pearsonr(gold, predicted).statistic),
        }
    if kind == "class":
        from sklearn import metrics

        return {"accuracy": metrics.accuracy_score(gold, predicted), "f1": metrics.f1_score(gold, predicted)}
    from seqeval import metrics

    spelt = ([[names[tag] for tag in row] for row in side] for side in (gold, predicted))
    return {"f1": float(metrics.f1_score(*spelt))}
