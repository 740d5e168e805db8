"""Figures for ranked documents, as trec_eval counts them for BEIR (Thakur et al. 2021)."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np


def ranking(
    rankings: Mapping[str, Sequence[str]], relevance: Mapping[str, Mapping[str, int]]
) -> dict[str, float]:
    """Means over the ranked queries that are judged. A document is relevant from a grade of 1.

    >>> ranking({"q": ["a", "b"]}, {"q": {"b": 1}})["mrr_at_10"]
    0.5
    """
    scores = [_score(ranked, relevance[query]) for query, ranked in rankings.items() if relevance.get(query)]
    return {name: fmean(score[name] for score in scores) for name in scores[0]} if scores else {}


def hit_rates(best: np.ndarray, pairs: np.ndarray, cutoffs: Sequence[int]) -> dict[int, float]:
    """The share of queries with any right answer among their first so many: image retrieval's recall.

    `best` [Q, K] numbers each query's top candidates, and `pairs` [P, 2] holds a query and an answer to it.

    >>> hit_rates(np.array([[0, 1], [0, 1]]), np.array([[0, 0], [0, 1], [1, 1]]), [1, 2])
    {1: 0.5, 2: 1.0}
    """
    queries, answers = pairs.T
    hits_PK = best[queries] == answers[:, None]
    return {k: len(np.unique(queries[hits_PK[:, :k].any(axis=1)])) / len(best) for k in cutoffs}


def _score(ranked: Sequence[str], grades: Mapping[str, int]) -> dict[str, float]:
    gains = [max(grades.get(document, 0), 0) for document in ranked[:100]]
    best = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    hits = [rank for rank, gain in enumerate(gains, 1) if gain]
    top_hits = [rank for rank in hits if rank <= 10]
    return {
        "ndcg_at_10": _discounted(gains[:10]) / _discounted(best[:10]) if best else 0.0,
        "recall_at_10": len(top_hits) / max(len(best), 1),
        "recall_at_100": len(hits) / max(len(best), 1),
        "mrr_at_10": 1 / top_hits[0] if top_hits else 0.0,
    }


def _discounted(gains: Sequence[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))
