"""The classes that a model tells apart, and what a file's labels are: see docs/reference/task_files.md."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from mlm.console import log
from mlm.errors import UserError, listed
from mlm.tasks.label_matching import key_of, match_labels
from mlm.tasks.tag.schemes import entities, entity_types, is_bare, respeller
from mlm.text.readers.cells import as_number, as_share, as_whole, split_names
from mlm.text.readers.examples import Label, Labelled, Reading, Tagged

MAX_CLASSES = 100_000
KINDS = {"single": "one class", "multiple": "any number of classes", "number": "a number"}
MISSING = re.compile(r"|-|\?|#?n/a|na|<na>|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)

_FEW_CLASSES = 20
_MARKS, _HASH = re.compile("[,;|]"), re.compile(r"(?<=\w)#(?=\w)")
_CODE = re.compile(r"[1-9]\d*\.[1-9]\d*")  # Amounts would sometimes have a 0 beside the point.

Shares = dict[str, float]
"""Each class of an example, with its probability."""


@dataclasses.dataclass(frozen=True)
class Labels:
    kind: str
    """Whether an example has a `single` class, `multiple` classes or a `number`."""
    names: tuple[str, ...]
    """One for each output of the model; a number has the one name `score`."""
    _said: set[str] = dataclasses.field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def found_in(cls, examples: Sequence[Labelled], reading: Reading) -> Self:
        """The kind and names of the training labels, where `reading` does not give them.

        >>> Labels.found_in([Labelled(("Good",), "10"), Labelled(("Bad",), "9")], Reading())
        Labels(kind='single', names=('9', '10'))
        """
        kind, given = _kind_and_names(examples, reading)
        if kind == "number":
            labels = cls(kind, ("score",))
        else:
            rows = _shares_of(examples, kind, given)
            labels = cls(kind, given or _sorted_names(rows, examples))
            _check_count(labels, examples[0].place)
        if reading.label_kind == "auto" or not (given or kind == "number"):
            names = "" if kind == "number" else f" of these {len(labels.names):,}: {listed(labels.names)}"
            log.info(f"Each example has {KINDS[kind]}{names} (--config.data.label_kind={kind}).")
        return labels

    @staticmethod
    def are_classes(examples: Sequence[Labelled], reading: Reading) -> bool:
        """Whether each example has exactly one class."""
        kind, given = _kind_and_names(examples, reading)
        return kind == "single" and all(len(row) == 1 for row in _shares_of(examples, kind, given))

    @classmethod
    def of_tags(cls, examples: Sequence[Tagged], reading: Reading) -> Self:
        """The tags to learn. For entities: O, then B- and I- of each type, whether or not both occur."""
        tags = dict.fromkeys(
            [*_given_names(reading), *(tag for example in examples for tag in example.tags or ())]
        )
        if (types := entity_types(tags)) and not any(map(is_bare, tags)):
            if not reading.labels:
                found = [[name for name, _, _ in entities(example.tags or ())] for example in examples]
                types = sorted(_sorted_names(found, examples))
            names = ("O", *(f"{prefix}-{name}" for name in types for prefix in "BI"))
        else:
            names = _given_names(reading) or tuple(sorted(tags, key=lambda tag: (tag != "O", tag)))
        labels = cls("single", names)
        _check_count(labels, examples[0].place)
        log.info(f"Each word has one of {len(names):,} tags: {listed(names)}.")
        return labels

    def renamed(self, reading: Reading) -> Self:
        """With the names of `reading.labels` in the place of LABEL_0, LABEL_1 and so on."""
        given = _given_names(reading)
        if not given or self.names != tuple(f"LABEL_{index}" for index in range(len(self.names))):
            return self
        if len(given) != len(self.names):
            raise UserError(
                f"data.labels has {len(given)} names, but the model has {len(self.names)} labels."
            )
        return dataclasses.replace(self, names=given)

    def encode(self, examples: Sequence[Labelled], reading: Reading) -> np.ndarray:
        """Indices, [N] int32; for several classes or soft labels, [N, C] float32; or numbers, [N] float32."""
        if self.kind == "number":
            return np.array([_number_of(example) for example in examples], np.float32)
        rows = _shares_of(examples, self.kind, self.renamed(reading).names)
        index = self._match(_first_places(rows, examples), reading)
        if self.kind == "single" and all(len(row) == 1 for row in rows):
            return np.array([index[name] for (name,) in rows], np.int32)
        shares = np.zeros((len(rows), len(self.names)), np.float32)
        for encoded, row in zip(shares, rows, strict=True):
            encoded[[index[name] for name in row]] = list(row.values())
        return shares / shares.sum(axis=1, keepdims=True) if self.kind == "single" else shares

    def encode_tags(self, examples: Sequence[Tagged], reading: Reading) -> list[np.ndarray]:
        """For each example, the index of each word's tag in this model's scheme, as int32."""
        respell, places = respeller(self.renamed(reading).names), dict[str, str]()
        rows = [respell(example.tags or ()) for example in examples]
        for row, example in zip(rows, examples, strict=True):
            places |= {tag: example.place_of(row.index(tag)) for tag in row if tag not in places}
        index = self._match(places, reading)
        return [np.array([index[tag] for tag in row], np.int32) for row in rows]

    def say(self, remark: str) -> None:
        """Once, however often a run measures."""
        if remark not in self._said:
            self._said.add(remark)
            log.info(remark)

    def _match(self, places: Mapping[str, str], reading: Reading) -> Mapping[str, int]:
        given = reading.classes
        were_sorted = reading.remembered.get("labels") == ""
        return match_labels(places, self.renamed(reading).names, given, self.say, were_sorted=were_sorted)


def _kind_and_names(examples: Sequence[Labelled], reading: Reading) -> tuple[str, tuple[str, ...]]:
    """The kind that is set or else found, and any classes that the user lists."""
    given = _given_names(reading)
    return _kind_of(examples, given) if reading.label_kind == "auto" else reading.label_kind, given


def _given_names(reading: Reading) -> tuple[str, ...]:
    """The classes that the user lists, each of which must be listed once."""
    names = split_names(reading.labels)
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"data.labels has {listed(twice)} twice; name each class once.")
    return tuple(names)


def _first_places(rows: Iterable[Iterable[str]], examples: Sequence[Labelled | Tagged]) -> dict[str, str]:
    places: dict[str, str] = {}
    for row, example in zip(rows, examples, strict=True):
        for name in row:
            places.setdefault(name, example.place)
    return places


def _number_of(example: Labelled) -> float:
    number = as_number(example.label) if isinstance(example.label, str) else None
    if number is None or abs(number) > float(np.finfo(np.float32).max):
        raise UserError(
            f"{example.place}: the label {listed([str(example.label)])} is not a number such as 2.5; mend it."
        )
    return number


def _sorted_names(rows: Sequence[Collection[str]], examples: Sequence[Labelled | Tagged]) -> tuple[str, ...]:
    """Each class once, in its commonest spelling: numbers by size, then words by the alphabet."""
    counts, spellings = collections.Counter(name for row in rows for name in row), dict[str, str]()
    for name, _ in counts.most_common():
        key = name if name.isdigit() else key_of(name)  # 01 is a code of its own.
        spellings.setdefault(key, name if as_whole(name) is None else key)
    numbers = {name: number for name in spellings.values() if (number := as_number(name)) is not None}
    for name in spellings.values():
        is_stray = name in numbers and len(numbers) == counts[name] == 1 and len(rows) > 5 * len(counts) > 10
        if is_stray or (name[-1] in ".,;!" and name[:-1] in counts):
            raise UserError(
                f"{_first_places(rows, examples)[name]}: the label {name[:40]!r} looks like a slip among "
                f"{listed(counts)}; mend it, or list the classes in --config.data.labels."
            )
    return tuple(
        sorted(spellings.values(), key=lambda x: (x not in numbers, numbers.get(x, 0), x.casefold()))
    )


def _check_count(labels: Labels, place: str) -> None:
    if len(labels.names) < (2 if labels.kind == "single" else 1):
        raise UserError(
            f"{place} and all that follow have the label {listed(labels.names) or 'missing'}, so there is "
            "nothing to learn. Check data.label_column, and that this is not a test set with hidden labels."
        )
    if len(labels.names) > MAX_CLASSES:
        raise UserError(
            f"{place} and those that follow have {len(labels.names):,} different labels, and "
            f"{MAX_CLASSES:,} is the most; check data.label_column."
        )


def _kind_of(examples: Sequence[Labelled], given: Sequence[str]) -> str:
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
        rows = _shares_of(examples, "multiple", given)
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


def _shares_of(examples: Sequence[Labelled], kind: str, names: Collection[str]) -> list[Shares]:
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
