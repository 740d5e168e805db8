"""Matching the labels in a file to those of a model, which may spell or number them otherwise."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from mlm.console import log
from mlm.errors import UserError, listed
from mlm.text.readers.cells import as_whole

_AFFIRMING = frozenset({"true", "yes", "y", "pos", "positive", "spam", "good", "toxic", "fraud"})
_DENYING = frozenset({"false", "no", "n", "neg", "negative", "none", "other", "neutral", "normal", "benign"})


def key_of(label: str) -> str:
    """What two spellings of one label share."""
    label = label.removeprefix("__label__")
    whole = as_whole(re.sub(r"^0+(?=\d)", "", label))
    return unicodedata.normalize("NFKC", label).casefold() if whole is None else str(whole)


def named_positive(names: Sequence[str]) -> int | None:
    """Of two classes, the one whose name says so, or the greater number.

    >>> named_positive(["spam", "ham"]), named_positive(["1", "2"]), named_positive(["cat", "dog"])
    (0, 1, None)
    """
    if None not in (numbers := [as_whole(name) for name in names]):
        return numbers.index(max(numbers, key=lambda number: number or 0))
    for index, (one, other) in enumerate(itertools.permutations(map(str.casefold, names))):
        negates = re.fullmatch(rf"(not?|non|un|in|ir|dis)[-_ ]?{re.escape(one)}|(not?|non)[-_ ].+", other)
        if one in _AFFIRMING or other in _DENYING or negates:
            return index
    return None


def match_labels(
    places: Mapping[str, str],
    names: Sequence[str],
    given: Sequence[str],
    say: Callable[[str], None] = log.info,
    *,
    were_sorted: bool = False,
) -> dict[str, int]:
    """The index among `names` of each label in `places`, which says where each first occurs.

    `given` names the file's numbers. One rule must fit every label: a mix would take a file's 0 to 4 for a
    model's 1 to 5, and be wrong without a word. If `names` `were_sorted`, their order says nothing about a
    file's numbers.

    >>> match_labels({"0": "line 2", "1": "line 3"}, ["POSITIVE", "NEGATIVE"], ["negative", "positive"])
    {'0': 1, '1': 0}
    """
    by_name, among_given = _finder(names), _finder(given)
    # NLI data sets and models number their classes in every order.
    is_loose = any(as_whole(name) is not None or "entail" in name.casefold() for name in names)
    order = [] if is_loose or were_sorted else list(range(len(names)))
    if were_sorted and not is_loose and len(names) == 2 and (positive := named_positive(names)) is not None:
        order = [1 - positive, positive]

    def through_given(label: str) -> int | None:
        if (index := _index(label, len(given))) is not None:
            return by_name(given[index])
        index = among_given(label)
        return None if index is None else by_name(str(index))

    def by_position(label: str) -> int | None:
        return None if (index := _index(label, len(order))) is None else order[index]

    rules = [by_name, through_given if given else by_position]
    matches = [{label: index for label in places if (index := rule(label)) is not None} for rule in rules]
    best = max(matches, key=len)
    if unseen := [label for label in places if label not in best]:
        raise UserError(
            f"{places[unseen[0]]}: the label {listed(unseen[:1])} is not one of {listed(names)}. Mend it, or "
            "list the classes in the order in which they are numbered: --config.data.labels=A,B,C."
        )
    if best is not matches[0]:
        pairs = [
            f"{label[:40]!r} as {names[best[label]][:40]!r}" for label in sorted(best, key=best.__getitem__)
        ]
        cure = "" if given else " If the file numbers them otherwise, set --config.data.labels."
        say(f"Reading the label {', '.join(pairs[:10])}{', ...' if len(pairs) > 10 else ''}.{cure}")
    return best


def _finder(names: Sequence[str]) -> Callable[[str], int | None]:
    exact = {name: index for index, name in enumerate(names)}
    loose = {key_of(name): index for index, name in enumerate(names)}
    return lambda label: exact.get(label, loose.get(key_of(label)))


def _index(label: str, count: int) -> int | None:
    whole = {"false": 0, "true": 1}.get(label.casefold(), as_whole(label))
    return whole if whole is not None and 0 <= whole < count else None
