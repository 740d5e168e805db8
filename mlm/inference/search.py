"""Exact search of a corpus by vectors, keywords or both, and reranking of the hits by a pair model."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.inference.filters import matching
from mlm.inference.index_file import Entry, IndexFile, Provenance
from mlm.inference.indexing import Request, local, up_to_date, with_prefixes
from mlm.tasks.classify.metrics import positive_class
from mlm.tasks.embed.keywords import FUSED, Keywords, check_method, fused
from mlm.tasks.embed.vectors import Ranking, comparable, nearest_documents
from mlm.tasks.predictor import chunks
from mlm.text.cache import cached, discard
from mlm.text.digests import digest_of

if TYPE_CHECKING:
    from mlm.inference.pretrained import Pretrained

MAX_HITS = 10_000
CANDIDATES = 50
QUERIES_IN_A_BLOCK = 256  # They share one pass over the vectors.
_TERMS_VERSION = 1  # Raise it when `terms_of` changes, so that cached BM25 indexes are made anew.


@dataclasses.dataclass(frozen=True)
class Hit:
    id: str
    score: float  # The method's, or the reranker's if there is one.
    text: str  # The whole document.
    passage: str  # The part of it that fits the query best...
    start: int  # ...and the character at which that begins.
    fields: dict[str, Any]  # The record's other columns.


class Index:
    """A corpus, embedded once by one model."""

    def __init__(
        self, model: "Pretrained | None", data: str, path: files.Place | None, asked: Request
    ) -> None:
        """As `Pretrained.index`. The file holds the texts, so once it is made `data` is no longer needed."""
        check_method(asked.method)
        if model is None and asked.method != "bm25":
            raise UserError(f"--method={asked.method} needs a --model; --method=bm25 does without.")
        if not (data or path):
            raise UserError("an index needs data, or the path of one that was made earlier.")
        self._file = up_to_date(model, data, path, asked) if data else IndexFile(local(path or ""))
        self.path, self.size = self._file.path, self._file.provenance.size
        self._model, self._asked = model, asked
        self._allowed = functools.lru_cache(maxsize=1)(functools.partial(matching, self._file))
        if asked.method != "bm25":
            model, made = self._of_vectors()
            if model.loaded.assumes_prefixes and not made.prefix and asked.prefix is None:
                log.warning(
                    f"{self.path} was made without this model's prefixes; remove it to have them used."
                )

    def __len__(self) -> int:
        return len(self._file)

    def search(
        self,
        queries: Iterable[str],
        top: int = 10,
        *,
        method: str | None = None,
        where: Mapping[str, Any] | None = None,
        reranker: "Pretrained | None" = None,
        candidates: int = CANDIDATES,
    ) -> Iterator[list[Hit]]:
        """For each query in turn, the `top` documents, best first.

        `method` is `dense`, `bm25` or `hybrid`; by default the one that the index was opened with. `where`
        keeps the documents whose columns have these values, as in `{"year": 2024, "kind": ["memo", "mail"]}`.
        A `reranker` reads the query with each of the first `candidates`, and its scores order them.
        """
        if isinstance(queries, str):
            raise UserError("search takes a list of queries; put a single one in brackets.")
        check_request(top, candidates, reranker)
        check_method(method := method or self._asked.method)
        if method != "bm25":
            self._of_vectors()
        allowed = self._allowed(json.dumps(where, default=_as_plain)) if where else None
        if reranker is None:
            return (hits for _, hits in self._find(queries, top, method, allowed))
        found = self._find(queries, max(top, candidates), method, allowed)
        return (_reranked(reranker, query, hits)[:top] for query, hits in found)

    def _of_vectors(self) -> tuple["Pretrained", Provenance]:
        """The model and how it embeds queries, once it is known that they fit the vectors."""
        model, made, asked = self._model, self._file.provenance, self._asked
        if not made.model:
            raise UserError(f"{self.path} was made for bm25, without vectors; add --data to embed it.")
        if model is None or made.model != model.loaded.fingerprint:
            raise UserError(
                f"{self.path} was made by another model; use that one, or add --data to make it anew."
            )
        made = with_prefixes(made, model)
        for name in ("size", "document_prefix", "passages"):
            if (value := getattr(asked, name)) not in (None, getattr(made, name)):
                raise UserError(
                    f"{self.path} was not made with --{name}={value}; add --data to make it anew."
                )
        return model, made if asked.prefix is None else dataclasses.replace(made, prefix=asked.prefix)

    @functools.cached_property
    def _keywords(self) -> Keywords:
        key = digest_of([self._file.provenance.corpus, len(self), _TERMS_VERSION])
        directory = files.cache_root() / "keywords" / key

        def build() -> Keywords:
            discard(directory)
            with files.atomically(directory) as draft:
                Keywords.of(self._file.column("text")).save(draft)
            return Keywords.load(directory)

        return cached(directory, functools.partial(Keywords.load, directory), build)

    def _find(
        self, queries: Iterable[str], top: int, method: str, allowed: np.ndarray | None
    ) -> Iterator[tuple[str, list[Hit]]]:
        depth = max(top, FUSED) if method == "hybrid" else top
        for block in chunks(queries, QUERIES_IN_A_BLOCK):
            vectors: Any = [None] * len(block)
            sides = []
            if method != "bm25":
                model, made = self._of_vectors()
                vectors = model.embed(block, size=self.size, query=True, prefix=made.prefix)
                vectors = comparable(vectors, made.similarity)
                sides.append(nearest_documents(vectors, self._file.blocks(), depth, allowed))
            if method != "dense":
                sides.append(self._keywords.best(block, depth, allowed))
            for query, vector, *rankings in zip(block, vectors, *sides, strict=True):
                scores, rows = fused(rankings, top)
                words = None if method == "dense" else query
                found = zip(rows.tolist(), scores.tolist(), strict=True)
                yield query, [_hit(self._file[row], score, vector, words) for row, score in found]


def _as_plain(value: Any) -> Any:
    return list(value) if isinstance(value, set | frozenset | range) else str(value)


def _hit(entry: Entry, score: float, vector: np.ndarray | None, words: str | None) -> Hit:
    """Its passages are ranked as documents are: by the query's `vector`, its `words`, or both."""
    passages, best = [entry.text[start:end] for start, end in entry.spans.tolist()], 0
    if (count := len(passages)) > 1:
        sides = [] if vector is None else [Ranking(entry.vectors @ vector, np.arange(count))]
        sides += [] if words is None else Keywords.of(passages).best([words], count)
        scores, rows = fused(sides, 1)
        best = rows[scores.argmax()] if len(rows) else 0
    return Hit(
        entry.id, score, entry.text, passages[best], int(entry.spans[best, 0]), json.loads(entry.fields)
    )


def check_request(top: int, candidates: int, reranker: "Pretrained | None") -> None:
    """Refuses what `Index.search` would, for a caller that has yet to spend time on an index."""
    for name, count in {"top": top, "candidates": candidates}.items():
        if not 1 <= count <= MAX_HITS:
            raise UserError(f"--{name}={count} must be from 1 to {MAX_HITS:,}.")
    if reranker is not None:
        head = reranker.loaded.heads.get("classify")
        if head is None or head.outputs > 2 or head.pair is False:
            raise UserError(
                "a reranker gives a pair of texts a number or one of two classes, as "
                "cross-encoder/ms-marco-MiniLM-L6-v2 does; this model does not."
            )


def _reranked(reranker: "Pretrained", query: str, hits: list[Hit]) -> list[Hit]:
    """A reranker reads about two passages, so it begins at the best one unless the document is no longer."""
    labels = reranker.loaded.heads["classify"].labels
    texts = (hit.text if len(hit.text) < 2 * len(hit.passage) else hit.text[hit.start :] for hit in hits)
    predictions = reranker.predict([(query, text) for text in texts], task="classify")
    scores = (
        each.scores[labels[positive_class(labels)]] if len(labels) == 2 else each.score
        for each in predictions
    )
    scored = [dataclasses.replace(hit, score=score) for hit, score in zip(hits, scores, strict=True)]
    return sorted(scored, key=lambda hit: -hit.score)
