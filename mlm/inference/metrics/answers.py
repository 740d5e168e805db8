"""SQuAD's figures for answers (Rajpurkar et al. 2016, section 6.1), with version 2.0's empty answer."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

ARTICLE = re.compile(r"\b(?:a|an|the)\b")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answering(gold: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Scores each prediction by the best of its gold answers. A question without any wants an empty one.

    >>> answering([["The Eiffel Tower"], ["in 1889", "1889"]], ["Eiffel tower!", "1890"])
    {'exact_match': 0.5, 'f1': 0.5}
    """
    scores = [_score(*pair) for pair in zip(gold, predicted, strict=True)]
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


def _score(answers: Sequence[str], prediction: str) -> dict[str, float]:
    said = _words(prediction)
    wanted = [words for words in map(_words, answers) if words] or [[]]
    return {"exact_match": float(said in wanted), "f1": max(_overlap(words, said) for words in wanted)}


def _words(text: str) -> list[str]:
    return ARTICLE.sub(" ", text.lower().translate(NO_PUNCTUATION)).split()


def _overlap(wanted: list[str], said: list[str]) -> float:
    if not wanted and not said:
        return 1.0
    return 2 * (Counter(wanted) & Counter(said)).total() / (len(wanted) + len(said))
