"""BM25, and its fusion with the similarity of vectors."""

import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import Stemmer

from mlm.errors import UserError, suggest
from mlm.tasks.embed.vectors import Ranking, largest

METHODS = ("dense", "bm25", "hybrid")
FUSED = 1_000  # Documents that each side of a hybrid search proposes.
KEYWORD_WEIGHT = 0.5

# Thai, Lao, Khmer, kana and Han have no spaces, so their terms are characters and pairs of them.
_UNSPACED = "\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# To `\w`, the vowel signs of Indic scripts are no letters.
_WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+")
_CHARACTER, _PAIR = re.compile(f"[{_UNSPACED}]"), re.compile(f"(?=([{_UNSPACED}]{{2}}))")


@functools.cache
def _bm25s() -> Any:
    """Imported late, since that starts JAX's devices. It also sets its logger to DEBUG."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    return bm25s


def check_method(method: str) -> None:
    if method not in METHODS:
        raise UserError(f"--method={method} is not known; {suggest(method, METHODS)}")


def terms_of(texts: Iterable[str]) -> Iterable[list[str]]:
    """Each text's words, in lower case, with English ones stemmed and the commonest left out.

    >>> list(terms_of(["The ferries of Köln", "东京"]))
    [['ferri', 'köln'], ['东', '京', '东京']]
    """
    stemmer, common = Stemmer.Stemmer("english"), frozenset(_bm25s().stopwords.STOPWORDS_EN)
    for text in (unicodedata.normalize("NFKC", text).casefold() for text in texts):
        stems = stemmer.stemWords([word for word in _WORD.findall(text) if word not in common])
        yield stems if text.isascii() else stems + _CHARACTER.findall(text) + _PAIR.findall(text)


class Keywords:
    """A BM25 index of whole documents."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        ids = {"": 0}
        # A document without terms gets one that no query has, or the mean length could be 0.
        rows = [[ids.setdefault(term, len(ids)) for term in terms] or [0] for terms in terms_of(texts)]
        engine = _bm25s().BM25(csc_backend="scipy")
        engine.index((rows, ids), show_progress=False)
        return cls(engine)

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            return cls(_bm25s().BM25.load(directory, mmap=True))
        except (OSError, ValueError, TypeError, KeyError, EOFError) as error:
            raise UserError(f"{directory} holds no BM25 index.") from error

    def save(self, directory: Path) -> None:
        self._engine.save(directory, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        """Of every document."""
        (terms,) = terms_of([query])
        return self._engine.get_scores_from_ids(self._engine.get_tokens_ids(terms))

    def best(self, queries: Sequence[str], top: int, allowed: np.ndarray | None = None) -> list[Ranking]:
        """For each query, the `top` of the documents that share a term with it."""
        found = []
        for scores in map(self.scores, queries):
            rows = np.flatnonzero(scores if allowed is None else scores * allowed)
            ((best,), (places,)) = largest([scores[None, rows]], top)
            found.append(Ranking(best, rows[places]))
        return found


def fused(sides: Sequence[Ranking], top: int) -> Ranking:
    """One ranking as it is; or of a dense and a BM25 one, the weighted mean of scores scaled from 0 to 1.

    A document that a side does not list has 0 there.
    """
    if len(sides) == 1:
        return sides[0]
    dense, keywords = sides
    rows, places = np.unique(np.concatenate([dense.rows, keywords.rows]), return_inverse=True)
    spread = dense.scores - dense.scores.min(initial=np.inf)
    parts = [(1 - KEYWORD_WEIGHT) * _up_to_one(spread), KEYWORD_WEIGHT * _up_to_one(keywords.scores)]
    ((scores,), (best,)) = largest([np.bincount(places, np.concatenate(parts))[None]], top)
    return Ranking(scores, rows[best])


def _up_to_one(scores: np.ndarray) -> np.ndarray:
    return scores / most if (most := scores.max(initial=0)) else np.ones_like(scores)
