"""Target vectors for a corpus's sentences: those of the start, moved so that they rank as hybrid search does.

The teacher adds the mean of a table of token vectors to a text's frozen vector. With no encoder to run, each
sentence can be ranked against every section, which gives far more signal than in-batch negatives do.
In names, Q is the sentences of a step and N the sections.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from mlm.console import Progress
from mlm.models.heads import unit_length
from mlm.tasks.embed.keywords import Keywords
from mlm.tasks.embed.vectors import normalised
from mlm.tasks.embed_adapt.data import Section

STEPS, SENTENCES_A_STEP = 60, 1_024
RATE, RETRIEVERS_RATE = 0.08, 0.016  # A retriever has less to gain from keywords, and more to lose.
KEYWORD_WEIGHT = 0.05  # Of a BM25 score, beside a cosine.
# Inverse temperatures. Soft labels order the other sections too, and gain twice what hard ones do.
LABEL_SCALE, SCALE = 5.0, 10.0


def targets(
    sections: Sequence[Section],
    tokens: Sequence[np.ndarray],
    vectors: np.ndarray,
    seed: int,
    *,
    is_retriever: bool,
) -> np.ndarray:
    """One for each sentence of the `sections`, as long as its own of the `vectors`."""
    sentences, sizes = [each for section in sections for each in section], np.array(list(map(len, tokens)))
    _, columns = np.unique(np.concatenate(tokens), return_inverse=True)  # Only the tokens that occur.
    query_bags = _shares(sizes, columns, np.ones(len(columns)))
    # A section is the mean of its sentences, which saves embedding the corpus a second time.
    members, units = _shares(list(map(len, sections)), np.arange(len(sizes)), sizes), normalised(vectors)
    document_bags, means = members @ query_bags, normalised(members @ units)
    # Some models' vectors all point one way. Centred, their cosines spread as the constants assume.
    centre = means.mean(axis=0)
    queries, documents = normalised(units - centre), normalised(means - centre)
    keywords = Keywords.of(list(map(" ".join, sections)))
    order = np.random.default_rng(seed).permutation(len(sentences))

    table = np.zeros((query_bags.shape[1], queries.shape[1]), np.float32)
    optimizer = optax.adam(RETRIEVERS_RATE if is_retriever else RATE)
    state, update = optimizer.init(table), jax.jit(optimizer.update)
    with Progress("Fitting the teacher", STEPS, unit="steps") as progress:
        for step, rows in enumerate(np.resize(order, (STEPS, min(SENTENCES_A_STEP, len(order)))), 1):
            bm25_QN = np.stack([keywords.scores(sentences[row]) for row in rows])
            hybrid_QN = queries[rows] @ documents.T + KEYWORD_WEIGHT * bm25_QN
            moved = queries[rows] + query_bags[rows] @ table, documents + document_bags @ table
            of_queries, of_documents = jax.device_get(_gradients(moved, hybrid_QN))
            change, state = update(query_bags[rows].T @ of_queries + document_bags.T @ of_documents, state)
            table = table + np.asarray(change)
            progress.update(step)
    return normalised(queries + query_bags @ table) * np.linalg.norm(vectors, axis=1, keepdims=True)


@jax.jit
@jax.grad
def _gradients(vectors: tuple[Array, Array], hybrid_QN: Array) -> Array:
    queries, documents = map(unit_length, vectors)
    labels_QN = jax.nn.softmax(LABEL_SCALE * hybrid_QN)
    return optax.softmax_cross_entropy(SCALE * queries @ documents.T, labels_QN).mean()


def _shares(counts: Any, columns: np.ndarray, weights: np.ndarray) -> Any:
    """A sparse matrix whose rows take `counts` of the `weights` in turn, and sum to 1."""
    import scipy.sparse

    rows = np.repeat(np.arange(len(counts)), counts)
    shares = weights / np.bincount(rows, weights)[rows]
    return scipy.sparse.csr_array((shares.astype(np.float32), (rows, columns)))
