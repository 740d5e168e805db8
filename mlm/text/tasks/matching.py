"""Matching the labels in a file to those of a model, which may spell or number them otherwise."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence

from mlm.console import log
from mlm.errors import UserError
from mlm.text.tasks.cells import as_whole, listed


def key_of(label: str) -> str:
    """What two spellings of one label share."""
    whole = as_whole(label)
    return unicodedata.normalize("NFKC", label).casefold() if whole is None else str(whole)


def match_labels(
    places: Mapping[str, str], names: Sequence[str], given: Sequence[str], said: set[str] | None = None
) -> dict[str, int]:
    """The index among `names` of each label in `places`, which says where each first occurs.

    `given` names the file's numbers. One rule must fit every label: a mix would take a file's 0 to 4 for a
    model's 1 to 5, and be wrong without a word. A remark that is in `said` is not made again.

    >>> match_labels({"0": "line 2", "1": "line 3"}, ["POSITIVE", "NEGATIVE"], ["negative", "positive"])
    {'0': 1, '1': 0}
    """
    by_name, among_given = _finder(names), _finder(given)
    are_numbered = any(as_whole(name) is not None for name in names)

    def through_given(label: str) -> int | None:
        if (index := _index(label, len(given))) is not None:
            return by_name(given[index])
        index = among_given(label)
        return None if index is None else by_name(str(index))

    def by_position(label: str) -> int | None:
        return _index(label, len(names))

    rules = [by_name, *([through_given] if given else [] if are_numbered else [by_position])]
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
        remark = f"Reading the label {', '.join(pairs[:10])}{', ...' if len(pairs) > 10 else ''}.{cure}"
        if remark not in (said := set() if said is None else said):
            said.add(remark)
            log.info(remark)
    return best


def _finder(names: Sequence[str]) -> Callable[[str], int | None]:
    exact = {name: index for index, name in enumerate(names)}
    loose = {key_of(name): index for index, name in enumerate(names)}
    return lambda label: exact.get(label, loose.get(key_of(label)))


def _index(label: str, count: int) -> int | None:
    whole = {"false": 0, "true": 1}.get(label.casefold(), as_whole(label))
    return whole if whole is not None and 0 <= whole < count else None
