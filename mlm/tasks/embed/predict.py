"""Vectors for texts, and how well they order pairs and find documents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mlm.errors import UserError
from mlm.tasks.classify.metrics import correlation
from mlm.tasks.classify.predict import Rating
from mlm.tasks.embed.keywords import FUSED, Keywords, fused
from mlm.tasks.embed.metrics import ranking
from mlm.tasks.embed.passages import passage_spans, token_offsets
from mlm.tasks.embed.vectors import Passages, comparable, nearest_documents, normalised
from mlm.tasks.predictor import CHUNK, Predictor, as_texts, chunks, with_progress
from mlm.text.readers.examples import Collection, Document, Related

if TYPE_CHECKING:
    from mlm.tasks.embed.objective import Embedding

RANKED = 100  # Documents for each query, which is as far as any figure looks.


class Embedder(Predictor[Related, Rating]):
    task: "Embedding"
    judged_by: ClassVar[tuple[str, ...]] = ("spearman", "ndcg_at_10")
    size: int | None = None
    """If set, predictions and figures use only the first so many values of each vector."""
    method: str = "dense"
    passages: bool = False
    """Whether a collection's documents are ranked by their best passage, and not by their start."""

    def __call__(
        self, texts: Iterable[str], *, size: int | None = None, query: bool = False, chunk: int = CHUNK
    ) -> Iterator[np.ndarray]:
        """Streams [N, D] blocks of vectors, in order. Texts get the prefix of a document, or of a `query`."""
        for some in chunks(texts, chunk):
            yield self._vectors([as_texts(text, (1,), "one text")[0] for text in some], size, query)
        self.task.report()

    def documents(
        self, texts: Sequence[str], *, passages: bool, size: int | None
    ) -> tuple[list[np.ndarray], Passages]:
        """The spans of each text's `passages`, or of the whole, and their vectors for comparing."""
        spans = [np.array([[0, len(text)]], np.int32) for text in texts]
        if passages:
            framer, prefix = self.task.framer, self.task.spec.document_prefix
            if (room := framer.room() - len(framer.ids([prefix])[0])) < 1:
                raise UserError(f"the document prefix leaves no room for text in {framer.length} tokens.")
            offsets = token_offsets(self.task.tokenizer, texts)
            spans = [passage_spans(own, len(text), room) for text, own in zip(texts, offsets, strict=True)]
        parts = (text[a:b] for text, own in zip(texts, spans, strict=True) for a, b in own.tolist())
        vectors = np.concatenate([self._vectors(some, size, query=False) for some in chunks(parts)])
        return spans, Passages(comparable(vectors, self.similarity), np.cumsum([0, *map(len, spans[:-1])]))

    @property
    def similarity(self) -> str:
        """`cosine` or `dot`, as the model was trained to be compared."""
        spec = self.task.spec
        if spec.unit_length and spec.similarity in ("dot", "euclidean"):  # They rank as the cosine does.
            return "cosine"
        if spec.similarity not in ("cosine", "dot"):
            raise UserError(
                f"this model's vectors are compared by {spec.similarity}, and only cosine and dot are "
                "supported; write them with embed, or change similarity_fn_name in a copy of the model."
            )
        return spec.similarity

    def example(self, given: Any) -> Related:
        return given if isinstance(given, Related) else Related(*as_texts(given, (2,), "a pair of texts"))  # type: ignore[arg-type]

    def predict_chunk(self, examples: Sequence[Related]) -> Iterable[Rating]:
        """The similarity of each pair."""
        first = self._comparable([each.query for each in examples], self.task.spec.prefix)
        second = self._comparable([each.positive for each in examples], self.task.second_prefix(scored=True))
        return map(Rating, (first * second).sum(axis=1).tolist())

    def measure(self, examples: Sequence[Related] | Collection) -> dict[str, float]:
        if isinstance(examples, Collection):
            return self._rank(examples, skip_own=True)
        if examples[0].score is None:
            return self._rank(_as_collection(examples), skip_own=False)
        if self.method != "dense" or self.passages:
            raise UserError("--method and --passages are for finding documents, and these pairs have scores.")
        found = [each.score for some in with_progress(examples) for each in self.predict_chunk(some)]
        return correlation(np.array([each.score for each in examples]), np.array(found))

    def _comparable(self, texts: Sequence[str], prefix: str) -> np.ndarray:
        return comparable(self._prefixed(texts, self.size, prefix), self.similarity)

    def _vectors(self, texts: Sequence[str], size: int | None, query: bool) -> np.ndarray:
        return self._prefixed(texts, size, self.task.spec.prefix_for(query=query))

    def _prefixed(self, texts: Sequence[str], size: int | None, prefix: str) -> np.ndarray:
        items = self.task.frame(texts, [prefix] * len(texts))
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

    def _rank(self, collection: Collection, *, skip_own: bool) -> dict[str, float]:
        """Keeps only each query's best documents so far, so the corpus's vectors are never held together.

        BEIR skips a query's own document: ArguAna's and Quora's queries are in the corpus.
        """
        texts, sides, rankings = [query.text for query in collection.queries], [], {}
        depth = FUSED if self.method == "hybrid" else RANKED + 1
        if self.method != "bm25":
            queries = np.concatenate(
                [self._comparable(some, self.task.spec.prefix) for some in chunks(texts)]
            )
            parts = ([each.text for each in some] for some in with_progress(collection.documents))
            blocks = (self.documents(some, passages=self.passages, size=self.size)[1] for some in parts)
            sides.append(nearest_documents(queries, blocks, depth))
        if self.method != "dense":
            sides.append(Keywords.of(each.text for each in collection.documents).best(texts, depth))
        for query, *found in zip(collection.queries, *sides, strict=True):
            scores, rows = fused(found, RANKED + 1)
            # Of equal scores, trec_eval puts the later id first.
            hits = sorted(zip(scores, (collection.documents[r] for r in rows), strict=True), reverse=True)
            rankings[query.id] = [
                hit.id for _, hit in hits if not (skip_own and _is_own(hit, query, collection))
            ]
        return ranking(rankings, collection.relevance)


def _is_own(document: Document, query: Document, collection: Collection) -> bool:
    """BEIR goes by the id alone, and so scores 0 where query 1 is answered by document 1, and so on."""
    if document.id != query.id:
        return False
    return document.text == query.text or collection.relevance[query.id].get(document.id, 0) <= 0


def _as_collection(examples: Sequence[Related]) -> Collection:
    """Each query looks for its positives among all the positives and negatives. A text is its own id."""
    relevance: dict[str, dict[str, int]] = {}
    for example in examples:
        relevance.setdefault(example.query, {})[example.positive] = 1
    texts = dict.fromkeys(text for example in examples for text in (example.positive, *example.negatives))
    return Collection([Document(t, t) for t in texts], [Document(t, t) for t in relevance], relevance)
