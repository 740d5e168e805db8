"""The usual names of columns, and choosing the one that holds the text."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlm.errors import UserError

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence")
# The rest are spelled as `plain_name` leaves them. Where there are tiers, an earlier one wins.
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("1string", "2string"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
)
LABEL_NAMES = (
    ("goldlabel",),
    ("label", "labels"),
    ("class", "category", "target", "sentiment", "intent", "isduplicate", "quality", "score", "rating"),
)
SCORE_NAMES = (
    ("goldlabel",),
    ("score", "similarity", "similarityscore"),
    ("label", "isduplicate", "quality"),
)
INPUT_NAMES = ("input", "inputs", "inputtext", "source", "sourcetext", "src", "prompt")
TARGET_NAMES = (
    ("target", "targets", "targettext", "tgt", "output", "outputs", "outputtext"),
    ("summary", "highlights", "translation", "completion", "response", "answer"),
)
WORD_NAMES = ("tokens", "token", "words", "word")
TAG_NAMES = (("tags", "tag", "labels", "label"), ("nertags", "nertag", "ner"), ("upos", "postags", "pos"))
QUERY_NAMES = ("query", "anchor", "question")
PASSAGE_NAMES = ("passage", "context", "paragraph", "document")
POSITIVE_NAMES = ("positive", "positives", "pos", "positivepassages")
ANSWER_NAMES = (("answers",), ("answer", "answertext"))
ID_NAMES = ("id", "docid", "documentid", "qid", "uid", "idx", "index")

_USUAL_NAMES = {*TEXT_NAMES, *INPUT_NAMES, *WORD_NAMES, *QUERY_NAMES}.union(*PAIR_NAMES, *LABEL_NAMES[:2])
_TWO_WORDS = re.compile(r"[a-zA-Z][,.;:!?]?\s+[a-zA-Z]")


def plain_name(name: str) -> str:
    """A column's name in lower case, with only its letters and digits.

    >>> plain_name("#1 String"), plain_name("gold_label")
    ('1string', 'goldlabel')
    """
    return re.sub(r"[\W_]", "", name.casefold())


def is_usual_name(name: str) -> bool:
    return bool(re.fullmatch(r"[#\w -]+", name.strip())) and plain_name(name) in _USUAL_NAMES


def choose_column(path: Path, rows: Iterable[Mapping[str, Any]], wanted: str) -> str | None:
    """The column called `wanted`, or else the one that clearly holds text; None if there are no rows.

    >>> choose_column(Path("reviews.csv"), [{"id": "r1", "review": "Well worth it."}], "")
    'review'
    """
    names: dict[str, None] = {}
    with_letters, with_phrases = set(), set()
    for row in rows:
        for name, value in row.items():
            names[name] = None
            if isinstance(value, str) and any(map(str.isalpha, value[:1000])):
                with_letters.add(name)
                if is_phrase(value[:1000]):
                    with_phrases.add(name)
    if not names:
        return None

    def called(*choices: str) -> set[str]:
        return {name for name in names if name.strip().casefold() in choices}

    if wanted:
        guesses = [{wanted} & set(names), called(wanted.strip().casefold())]
    else:
        guesses = [called("text"), called(*TEXT_NAMES) & with_letters, with_phrases, with_letters]
    best = next(filter(None, guesses), set())
    if len(best) == 1:
        return best.pop()
    problem = f"has no column {wanted!r}" if wanted else "has no one column that is clearly the text"
    present = ", ".join(repr(name[:40]) for name in list(names)[:30]) + (", ..." if len(names) > 30 else "")
    raise UserError(f"{path} {problem}. It has {present}; choose one with --config.data.column=NAME.")


def is_phrase(value: str) -> bool:
    # Chinese, Japanese and Thai put no spaces between words, but identifiers and labels are mostly ASCII.
    return bool(_TWO_WORDS.search(value)) or not value.isascii()
