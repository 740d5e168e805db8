"""What a column of labels holds: one class, several or a number (see docs/reference/task_files.md)."""

import collections
import re
from collections.abc import Collection, Sequence

from mlm.errors import UserError
from mlm.text.readers.cells import as_number, as_share, as_whole
from mlm.text.readers.examples import Label, Labelled

KINDS = {"single": "one class", "multiple": "any number of classes", "number": "a number"}

_FEW_CLASSES = 20
_DELIMITER = re.compile(r"[,;|]|(?<=\w)#(?=\w)")
_CODE = re.compile(r"[1-9]\d*\.[1-9]\d*")  # Amounts would sometimes have a 0 beside the point.
_MISSING = re.compile(r"|-|\?|#?n/a|na|<na>|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)

Shares = dict[str, float]
"""Each class of an example, with its probability."""


def kind_of(examples: Sequence[Labelled], given: Sequence[str]) -> str:
    if not all(isinstance(example.label, str) for example in examples):
        rows = shares_of(examples, "multiple", given)
        is_soft = any(0 < share < 1 for row in rows for share in row.values())
        return "single" if is_soft and all(map(_adds_up, rows)) else "multiple"
    places = {str(example.label): example.place for example in reversed(examples)}
    cells = {cell: place for cell, place in places.items() if not _MISSING.fullmatch(cell)}
    delimited = [cell for cell in cells if _DELIMITER.search(cell)]
    if given:
        return "multiple" if delimited and not set(delimited) <= set(given) else "single"

    def unclear(cell: str, readings: str) -> UserError:
        cure = "set --config.data.label_kind to single, multiple or number"
        return UserError(f"{cells[cell]}: {cell[:40]!r} could be {readings}; {cure}.")

    if delimited and all(re.fullmatch(r"[-+]?\d+(,\d+)?", cell) for cell in cells):
        raise unclear(delimited[-1], "a number or two classes")
    numbers = {cell: number for cell in cells if (number := as_number(cell)) is not None}
    fractions = [cell for cell in numbers if as_whole(cell) is None]
    # A stray word among scores is a fault to report, not a reason to make each score a class.
    if fractions and 2 * len(numbers) > len(cells):
        are_codes = all(map(_CODE.fullmatch, cells))
        collide = len({numbers[cell] for cell in fractions}) < len(fractions)
        if are_codes and collide:
            return "single"
        if 2 * len(cells) <= len(examples) and (are_codes or (collide and len(cells) <= _FEW_CLASSES)):
            raise unclear(fractions[-1], "a class or an amount")
        return "number"
    wholes = {number: cell for cell, number in numbers.items()}
    if len(wholes) > _FEW_CLASSES and (min(wholes) not in (0, 1) or max(wholes) > 1.1 * len(wholes)):
        raise unclear(wholes[max(wholes)], "a class or an amount")
    parts = collections.Counter(part for cell in delimited for part in set(_split(cell)))
    if any(part in cells for part in parts):
        return "multiple"
    if any(count > 1 for count in parts.values()):
        raise unclear(delimited[-1], "one class or several")
    return "single"


def shares_of(examples: Sequence[Labelled], kind: str, names: Collection[str]) -> list[Shares]:
    """`names` are those of the classes, if they are known."""
    known, lists = set(names), [each.label for each in examples if isinstance(each.label, tuple)]
    lengths, items = set(map(len, lists)), {item: as_share(item) for label in lists for item in label}
    # Such lists hold a value for each class, unless [0, 1] could be two classes out of many.
    are_vectors = len(lengths) == 1 and min(lengths) > 1 and None not in items.values()
    are_vectors &= lengths != {2} or len(known) <= 2

    def shares(label: Label | None, place: str) -> Shares:
        if isinstance(label, tuple) and are_vectors:
            label = {str(index): items[item] or 0.0 for index, item in enumerate(label)}
        if not isinstance(label, dict):
            is_whole = kind == "single" or label in known or _MISSING.fullmatch(str(label))
            found = label if isinstance(label, tuple) else [label or ""] if is_whole else _split(label or "")
            label = dict.fromkeys(filter(None, found), 1.0)
            if missing := [name for name in label if name not in known and _MISSING.fullmatch(name)]:
                cure = "give one or remove the example; if it is a class, list all in --config.data.labels"
                raise UserError(f"{place}: the label is missing ({missing[0]!r}); {cure}.")
        if kind == "single" and not label:
            raise UserError(f"{place}: the label is missing; give one, or remove the example.")
        if kind == "single" and not _adds_up(label):
            cure = "to train on several, set --config.data.label_kind=multiple"
            raise UserError(f"{place}: the labels add up to {sum(label.values()):g}, not to one; {cure}.")
        return {name: share for name, share in label.items() if share}

    return [shares(example.label, example.place) for example in examples]


def _adds_up(shares: Shares) -> bool:
    """To 1, but for rounding."""
    return abs(sum(shares.values()) - 1) <= min(0.0101 * len(shares), 0.05)


def _split(cell: str) -> list[str]:
    return [part.strip() for part in _DELIMITER.split(cell) if part.strip()]
