"""What a column of labels holds: one class, several or a number (see docs/reference/task_files.md)."""

import collections
import re
from collections.abc import Collection, Sequence

from mlm.errors import UserError
from mlm.text.readers.cells import as_number, as_share, as_whole
from mlm.text.readers.examples import Label, Labelled

KINDS = {"single": "one class", "multiple": "any number of classes", "number": "a number"}

_FEW_CLASSES = 20
_MARKS, _HASH = re.compile("[,;|]"), re.compile(r"(?<=\w)#(?=\w)")
_CODE = re.compile(r"[1-9]\d*\.[1-9]\d*")  # Amounts would sometimes have a 0 beside the point.
MISSING = re.compile(r"|-|\?|#?n/a|na|<na>|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)

Shares = dict[str, float]
"""Each class of an example, with its probability."""


def kind_of(examples: Sequence[Labelled], given: Sequence[str]) -> str:
    """Which of `KINDS` the labels are. Raises `UserError` where two readings are likely."""
    if not all(isinstance(example.label, str) for example in examples):
        items = {item for example in examples for item in example.label or ()}
        sizes = {len(each.label) if isinstance(each.label, tuple) else 0 for each in examples}
        are_counts = None not in map(as_number, items) and None in map(as_share, items)
        if are_counts and len(sizes) == 1 and min(sizes) > 1:
            raise UserError(
                f"{examples[0].place}: these lists could be classes or counts. For classes, set "
                "--config.data.label_kind=multiple; write counts as shares that add up to 1."
            )
        rows = shares_of(examples, "multiple", given)
        is_soft = any(0 < share < 1 for row in rows for share in row.values())
        return "single" if is_soft and all(map(_adds_up, rows)) else "multiple"
    places = {str(example.label): example.place for example in reversed(examples)}
    cells = {cell: place for cell, place in places.items() if not MISSING.fullmatch(cell)}
    delimited = list(filter((delimiter := _delimiter(examples)).search, cells))
    if given:
        return "multiple" if delimited and not set(delimited) <= set(given) else "single"

    def unclear(cell: str, readings: str) -> UserError:
        cure = "set --config.data.label_kind to single, multiple or number"
        return UserError(f"{cells[cell]}: {cell[:40]!r} could be {readings}; {cure}.")

    if delimited and all(re.fullmatch(r"[-+]?\d+(,\d+)?", cell) for cell in cells):
        raise unclear(delimited[-1], "a number or two classes")
    if not delimited and any(re.fullmatch(r"0\d[\d.]*", cell) for cell in cells):
        return "single"
    numbers = {cell: number for cell in cells if (number := as_number(cell)) is not None}
    fractions = [cell for cell in numbers if as_whole(cell) is None]
    # A stray word among scores is a fault to report, not a reason to make each score a class.
    if fractions and 2 * len(numbers) > len(cells):
        are_codes = all(map(_CODE.fullmatch, cells))
        collide = len({numbers[cell] for cell in fractions}) < len(fractions)
        if are_codes and collide:
            return "single"
        if (are_codes and 2 * len(cells) <= len(examples)) or (collide and len(cells) <= _FEW_CLASSES):
            raise unclear(fractions[-1], "a class or an amount")
        return "number"
    wholes = {number: cell for cell, number in numbers.items()}
    if len(wholes) > _FEW_CLASSES and (min(wholes) not in (0, 1) or max(wholes) > 1.1 * len(wholes)):
        raise unclear(wholes[max(wholes)], "a class or an amount")
    parts = collections.Counter(part for cell in delimited for part in set(_split(cell, delimiter)))
    if any(part in cells for part in parts):
        return "multiple"
    if delimiter is _HASH:  # In FOOD#QUALITY and FOOD#PRICES each part keeps its place, unlike in a list.
        placed = {each for cell in delimited for each in enumerate(cell.split("#"))}
        parts = collections.Counter(part for _, part in placed)
    if any(times > 1 for times in parts.values()):
        raise unclear(delimited[-1], "one class or several")
    return "single"


def shares_of(examples: Sequence[Labelled], kind: str, names: Collection[str]) -> list[Shares]:
    """Each example's classes with their probabilities. `names` are those of the classes, if known."""
    known, lists = set(names), [each.label for each in examples if isinstance(each.label, tuple)]
    lengths, items = set(map(len, lists)), {item: as_share(item) for label in lists for item in label}
    # Such lists hold a value for each class, unless [0, 1] could be two classes out of many.
    are_vectors = len(lengths) == 1 and min(lengths) > 1 and None not in items.values()
    are_vectors &= lengths != {2} or len(known) <= 2
    delimiter = _delimiter(examples)

    def shares(label: Label | None, place: str) -> Shares:
        if isinstance(label, tuple) and are_vectors:
            label = {str(index): items[item] or 0.0 for index, item in enumerate(label)}
        if not isinstance(label, dict):
            if not isinstance(label, tuple):
                is_whole = kind == "single" or label in known
                label = (label or "",) if is_whole else _split(label or "", delimiter)
            label = dict.fromkeys(filter(None, label), 1.0)
            if missing := [name for name in label if name not in known and MISSING.fullmatch(name)]:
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


def _delimiter(examples: Sequence[Labelled]) -> re.Pattern[str]:
    """A # parts classes, as doccano writes them, only in a file where nothing else does."""
    return _MARKS if any(_MARKS.search(x.label) for x in examples if isinstance(x.label, str)) else _HASH


def _split(cell: str, delimiter: re.Pattern[str]) -> tuple[str, ...]:
    return tuple(part.strip() for part in delimiter.split(cell) if part.strip())
