"""SQuAD's figures for answers (Rajpurkar et al. 2016, section 6.1), with version 2.0's empty answer.

Scripts that put no spaces between words are compared by character, as MLQA does for Chinese (Lewis et al.
2020): without any punctuation, and with other scripts' words kept whole.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

ARTICLE = re.compile(r"\b(?:a|an|the)\b")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Thai and Lao, Burmese, Khmer, iteration marks, kana, and the ideographs.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
_CHARACTER, _WORD = re.compile(f"[{_UNSPACED}]"), re.compile(rf"[^\W\d{_UNSPACED}]+")
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def answering(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], passages: Sequence[str] | None = None
) -> dict[str, float]:
    """Scores each prediction by the best of its gold answers. A question without any wants an empty one.

    Its passage tells a question's language, since an English one may ask for a name in Chinese characters.
    Without `passages`, the gold answers do.

    >>> answering([["The Eiffel Tower"], ["in 1889", "1889"]], ["Eiffel tower!", "1890"])
    {'exact_match': 0.5, 'f1': 0.5}
    >>> answering([["长江。"]], ["长江大桥"])
    {'exact_match': 0.0, 'f1': 0.6666666666666666}
    """
    contexts = passages or [" ".join(answers) for answers in gold]
    scores = [_score(*each) for each in zip(gold, predicted, contexts, strict=True)]
    answerable = [score for score, answers in zip(scores, gold, strict=True) if answers]
    unanswerable = [score for score, answers in zip(scores, gold, strict=True) if not answers]
    groups = {"": scores} if scores else {}
    if answerable and unanswerable:
        groups |= {"/answerable": answerable, "/unanswerable": unanswerable}
    return {
        name + suffix: fmean(score[name] for score in group)
        for suffix, group in groups.items()
        for name in group[0]
    }


def _score(answers: Sequence[str], prediction: str, context: str) -> dict[str, float]:
    characters = len(_CHARACTER.findall(context))
    split = _characters if characters and characters >= len(_WORD.findall(context)) else _words
    said = split(prediction)
    wanted = [words for words in map(split, answers) if words] or [[]]
    return {"exact_match": float(said in wanted), "f1": max(_overlap(words, said) for words in wanted)}


def _words(text: str) -> list[str]:
    return ARTICLE.sub(" ", text.lower().translate(NO_PUNCTUATION)).split()


def _characters(text: str) -> list[str]:
    kept = (each for each in text.lower().translate(NO_PUNCTUATION) if unicodedata.category(each)[0] != "P")
    return _TOKEN.findall("".join(kept))


def _overlap(wanted: list[str], said: list[str]) -> float:
    if not wanted and not said:
        return 1.0
    return 2 * (Counter(wanted) & Counter(said)).total() / (len(wanted) + len(said))
