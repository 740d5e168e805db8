"""Vectors for texts, and how well they order pairs and find documents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from mlm.errors import UserError
from mlm.inference import metrics
from mlm.inference.tasks.base import CHUNK, Predictor, as_texts, chunks, with_progress
from mlm.inference.tasks.classify import Rating
from mlm.inference.vectors import nearest, normalised
from mlm.objectives.tasks import Embedding
from mlm.text.tasks import Collection, Document, Related

RANKED = 100  # Documents for each query, which is as far as any figure looks.


class Embedder(Predictor[Related, Rating]):
    task: Embedding
    judged_by: ClassVar[tuple[str, ...]] = ("spearman", "ndcg_at_10")
    size: int | None = None
    """If set, predictions and figures use only the first so many values of each vector."""

    def __call__(
        self, texts: Iterable[str], *, size: int | None = None, query: bool = False, chunk: int = CHUNK
    ) -> Iterator[np.ndarray]:
        """Streams [N, D] blocks of vectors, in order. A `query` gets the model's prefix, if it has one."""
        for some in chunks(texts, chunk):
            yield self._vectors([as_texts(text, (1,), "one text")[0] for text in some], size, query)
        self.task.report()

    def example(self, given: Any) -> Related:
        return given if isinstance(given, Related) else Related(*as_texts(given, (2,), "a pair of texts"))  # type: ignore[arg-type]

    def predict_chunk(self, examples: Sequence[Related]) -> Iterable[Rating]:
        """The cosine of each pair."""
        sides = [self._vectors([each[side] for each in examples], self.size, True) for side in (0, 1)]  # type: ignore[misc]
        return map(Rating, (normalised(sides[0]) * normalised(sides[1])).sum(axis=1).tolist())

    def measure(self, examples: Sequence[Related] | Collection) -> dict[str, float]:
        if isinstance(examples, Collection):
            return self._rank(examples)
        if examples[0].score is None:
            return self._rank(_as_collection(examples))
        cosines = [each.score for some in with_progress(examples) for each in self.predict_chunk(some)]
        return metrics.correlation(np.array([each.score for each in examples]), np.array(cosines))

    def _vectors(self, texts: Sequence[str], size: int | None, query: bool) -> np.ndarray:
        items = self.task.framer.frame_texts([[text] for text in texts], self.task.spec.prefix * query)
        vectors = np.stack(self.runner(items)).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise UserError(
                "the model gives vectors that are not finite; its weights are damaged or diverged."
            )
        if size is None:
            return vectors
        if not 0 < size <= vectors.shape[1]:
            raise UserError(f"size={size} must be from 1 to the vectors' {vectors.shape[1]} values.")
        return normalised(vectors[:, :size]) if self.task.spec.unit_length else vectors[:, :size]

    def _rank(self, collection: Collection) -> dict[str, float]:
        """Keeps only each query's best documents so far, so the corpus's vectors are never held together."""

        def blocks(parts: Iterable[Sequence[Document]], query: bool) -> Iterator[np.ndarray]:
            return (normalised(self._vectors([d.text for d in some], self.size, query)) for some in parts)

        queries = np.concatenate(list(blocks(chunks(collection.queries), True)))
        _, best = nearest(queries, blocks(with_progress(collection.documents), False), RANKED)
        rankings = {
            query.id: [collection.documents[number].id for number in numbers]
            for query, numbers in zip(collection.queries, best.tolist(), strict=True)
        }
        return metrics.ranking(rankings, collection.relevance)


def _as_collection(examples: Sequence[Related]) -> Collection:
    """Each query looks for its positives among all the positives and negatives. A text is its own id."""
    relevance: dict[str, dict[str, int]] = {}
    for example in examples:
        relevance.setdefault(example.query, {})[example.positive] = 1
    texts = dict.fromkeys(text for example in examples for text in (example.positive, *example.negatives))
    return Collection([Document(t, t) for t in texts], [Document(t, t) for t in relevance], relevance)
