"""The usual names of columns, as `plain_name` spells them. Where there are tiers, an earlier one wins."""

import re

from mlm.text.columns import TEXT_NAMES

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
    ("instruction", "input"),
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
CAPTION_NAMES = (
    ("caption", "captions"),
    ("text", "texts"),
    ("sentence", "sentences", "description", "alttext"),
)
CLASS_NAMES = (("label",), ("class", "classname", "category"))
_VECTORS = ("vector", "vectors", "embedding", "embeddings", "emb", "embeds", "features")
VECTOR_NAMES = (tuple(f"{image}{name}" for image in ("image", "img") for name in (*_VECTORS, "")), _VECTORS)
ID_NAMES = ("id", "docid", "documentid", "qid", "uid", "idx", "index")

_USUAL_NAMES = {*TEXT_NAMES, *INPUT_NAMES, *WORD_NAMES, *QUERY_NAMES, *CAPTION_NAMES[0]}.union(
    *PAIR_NAMES, *LABEL_NAMES[:2]
)


def plain_name(name: str) -> str:
    """A column's name in lower case, with only its letters and digits.

    >>> plain_name("#1 String"), plain_name("gold_label")
    ('1string', 'goldlabel')
    """
    return re.sub(r"[\W_]", "", name.casefold())


def is_usual_name(name: str) -> bool:
    return bool(re.fullmatch(r"[#\w -]+", name.strip())) and plain_name(name) in _USUAL_NAMES
