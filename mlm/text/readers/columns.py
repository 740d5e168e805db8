"""What tells columns apart: their known names, and whether their cells are text.

Names are as `plain_name` spells them. Where there are tiers, an earlier one wins.
"""

import re
from typing import Any

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence")
PAIR_NAMES = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    *(("question", second) for second in ("sentence", "passage", "context", "answer")),
    *(("query", second) for second in ("passage", "document")),
    *(("premise", "hypothesis"), ("1string", "2string"), ("text", "textpair"), ("instruction", "input")),
    *(("claim", "evidence"), ("comment", "reply"), ("prompt", "response")),
)
LABEL_NAMES = (
    ("goldlabel",),
    ("label", "labels"),
    ("class", "category", "target", "sentiment", "intent", "isduplicate", "quality", "score", "rating"),
)
SCORE_NAMES = (
    ("goldlabel",),
    ("score", "similarity", "similarityscore", "relevance", "relevancescore", "relevant"),
    ("label", "isduplicate", "quality"),
)
INPUT_NAMES = ("input", "inputs", "inputtext", "source", "sourcetext", "src", "prompt")
TARGET_NAMES = (
    ("target", "targets", "targettext", "tgt", "output", "outputs", "outputtext"),
    ("summary", "highlights", "translation", "completion", "response", "answer"),
)
WORD_NAMES = ("tokens", "token", "words", "word")
SPAN_NAMES = ("spans", "entities", "annotations")
TAG_NAMES = (("tags", "tag", "labels", "label"), ("nertags", "nertag", "ner"), ("upos", "postags", "pos"))
SENTENCE_ID_NAMES = ("sentenceid", "sentid", "sentenceidx", "sentenceno", "sentencenumber", "sentence")
DOCUMENT_ID_NAMES = ("docid", "documentid", "doc", "document", "file", "filename", "fileid")
QUERY_NAMES = ("query", "anchor", "question")
PASSAGE_NAMES = ("passage", "context", "paragraph", "document")
POSITIVE_NAMES = ("positive", "positives", "pos", "positivepassages")
CAPTION_NAMES = (
    ("caption", "captions"),
    ("text", "texts"),
    ("sentence", "sentences", "description", "alttext"),
)
_VECTORS = ("vector", "vectors", "embedding", "embeddings", "emb", "embeds", "features")
VECTOR_NAMES = (tuple(f"{image}{name}" for image in ("image", "img") for name in (*_VECTORS, "")), _VECTORS)
GOOD_NAMES = ("sentencegood", "goodsentence", "good", "grammatical", "acceptable")
BAD_NAMES = ("sentencebad", "badsentence", "bad", "ungrammatical", "unacceptable")
ID_NAMES = ("id", "docid", "documentid", "qid", "uid", "idx", "index")

_PROSE = ("comment", "review", "tweet", "message", "post", "title", "headline", "abstract", "feedback")
_TEXTS = (TEXT_NAMES, INPUT_NAMES, WORD_NAMES, QUERY_NAMES, _PROSE, [f"{name}s" for name in _PROSE])
_OTHERS = (ID_NAMES, TAG_NAMES[0], ["utterance", "queryid", "upos"])
HEADER_NAMES = frozenset[str]().union(*_TEXTS, *_OTHERS, *PAIR_NAMES, *LABEL_NAMES, *CAPTION_NAMES)
"""Those that show a row to be a header. Names such as `positive` are left out, being labels as often."""

_TWO_WORDS = re.compile(r"[a-zA-Z][,.;:!?]?\s+[a-zA-Z]")


def plain_name(name: str) -> str:
    """A column's name in lower case, without spaces and the marks that join words.

    >>> plain_name("#1 String"), plain_name("gold_label")
    ('1string', 'goldlabel')
    """
    return re.sub(r"[ \xa0#_.:-]", "", name.strip().casefold())


def has_letters(value: Any) -> bool:
    """Whether a value is text with a letter in it."""
    return isinstance(value, str) and any(map(str.isalpha, value[:1000]))


def is_phrase(value: Any) -> bool:
    """Whether a value is text of several words."""
    # Chinese, Japanese and Thai put no spaces between words, but identifiers and labels are mostly ASCII.
    return has_letters(value) and (bool(_TWO_WORDS.search(value[:1000])) or not value[:1000].isascii())
