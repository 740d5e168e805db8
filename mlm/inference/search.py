"""Exact search of a corpus by similarity, and reranking of the nearest documents by a pair model."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.inference.index_file import IndexFile, Provenance, write_index
from mlm.tasks.classify.metrics import positive_class
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.embed.vectors import comparable, nearest, with_count
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.predictor import chunks
from mlm.text.cache import cached, discard
from mlm.text.digests import digest_of
from mlm.text.readers.examples import Document, Reading
from mlm.text.readers.inputs import PIPE, not_empty

if TYPE_CHECKING:
    from mlm.inference.pretrained import Pretrained

MAX_HITS = 10_000
CANDIDATES = 50
QUERIES_IN_A_BLOCK = 256  # They share one pass over the vectors.


@dataclasses.dataclass(frozen=True)
class Hit:
    id: str
    score: float  # The similarity, or the reranker's score if there is one.
    text: str


class Index:
    """A corpus, embedded once by one model."""

    def __init__(
        self, model: "Pretrained", data: str, path: files.Place | None, size: int | None, reading: Reading
    ) -> None:
        """As `Pretrained.index`. The file holds the texts, so once it is made `data` is no longer needed."""
        if data:
            self._file = _up_to_date(model, data, path, size, reading)
        elif path:
            self._file = IndexFile(_local(path))
        else:
            raise UserError("an index needs data, or the path of one that was made earlier.")
        self.path, self.size, self._model = self._file.path, self._file.provenance.size, model
        if self._file.provenance.model != model.loaded.fingerprint:
            raise UserError(
                f"{self.path} was made by another model; use that one, or add --data to make it anew."
            )
        if size not in (None, self.size):
            raise UserError(f"{self.path} was not made with --size={size}; add --data to make it anew.")

    def __len__(self) -> int:
        return len(self._file)

    def search(
        self,
        queries: Iterable[str],
        top: int = 10,
        *,
        reranker: "Pretrained | None" = None,
        candidates: int = CANDIDATES,
    ) -> Iterator[list[Hit]]:
        """For each query in turn, the `top` documents, best first.

        A `reranker` reads the query with each of the nearest `candidates`, and its scores order them.
        """
        if isinstance(queries, str):
            raise UserError("search takes a list of queries; put a single one in brackets.")
        check_request(top, candidates, reranker)
        if reranker is None:
            return (hits for _, hits in self._nearest(queries, top))
        found = self._nearest(queries, max(top, candidates))
        return (_reranked(reranker, query, hits)[:top] for query, hits in found)

    def _nearest(self, queries: Iterable[str], top: int) -> Iterator[tuple[str, list[Hit]]]:
        for block in chunks(queries, QUERIES_IN_A_BLOCK):
            vectors = self._model.embed(block, size=self.size, query=True)
            vectors = comparable(vectors, self._file.provenance.similarity)
            for query, scores, rows in zip(block, *nearest(vectors, self._file.blocks(), top), strict=True):
                found = zip(map(self._file.document, rows), scores.tolist(), strict=True)
                yield query, [Hit(document.id, score, document.text) for document, score in found]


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
    labels = reranker.loaded.heads["classify"].labels
    predictions = reranker.predict([(query, hit.text) for hit in hits], task="classify")
    scores = (
        each.scores[labels[positive_class(labels)]] if len(labels) == 2 else each.score
        for each in predictions
    )
    scored = [dataclasses.replace(hit, score=score) for hit, score in zip(hits, scores, strict=True)]
    return sorted(scored, key=lambda hit: -hit.score)


def _up_to_date(
    model: "Pretrained", data: str, path: files.Place | None, size: int | None, reading: Reading
) -> IndexFile:
    """The index at `path`, or in the cache, made first unless it is of this corpus, model and size."""
    if data == PIPE:
        raise UserError("the corpus cannot come from standard input; save it to a file.")
    corpus = fingerprint(data, reading)
    wanted = Provenance(model.loaded.fingerprint, corpus, size, model.embedder.similarity)
    # In the cache it goes by where the corpus is, so that an edited corpus replaces its old index.
    key = digest_of([str(files.absolute(files.user_path(data))), wanted.model, size])
    file = _local(path) if path else files.cache_root() / "indexes" / f"{key}.arrow"

    def current() -> IndexFile:
        if (index := IndexFile(file)).provenance != wanted:
            raise UserError(f"{file} is out of date.")
        return index

    def update() -> IndexFile:
        old = None
        try:
            old = IndexFile(file) if file.exists() else None
        except UserError:
            if path:  # The user's own file may be anything, or the last copy of its texts.
                raise
            discard(file)
        if old is not None and old.provenance == wanted:
            return old
        log.info(f"Indexing {data} in {file}{_reason(old, wanted)}.")
        write_index(file, wanted, _embedded(model, not_empty(read_documents(data, reading), data), size))
        return IndexFile(file)

    return update() if path else cached(file, current, update)


def _embedded(
    model: "Pretrained", documents: Iterable[Document], size: int | None
) -> Iterator[tuple[list[Document], np.ndarray]]:
    (ahead, behind), embedder = itertools.tee(documents), model.embedder
    for vectors in with_count(embedder((document.text for document in ahead), size=size)):
        yield list(itertools.islice(behind, len(vectors))), comparable(vectors, embedder.similarity)


def _reason(old: IndexFile | None, wanted: Provenance) -> str:
    if old is None:
        return ""
    changed = [name for name, value in vars(wanted).items() if getattr(old.provenance, name) != value]
    return f" again, for another {' and '.join(changed)}"


def _local(path: files.Place) -> Path:
    if files.is_remote(path):
        raise UserError(f"an index is mapped into memory, so {path} will not do; name a local file.")
    return files.user_path(path)
