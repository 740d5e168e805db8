"""The classes that a model tells apart, and how a file's labels map onto them."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.text.tasks.cells import as_number, as_whole, listed, split_names
from mlm.text.tasks.examples import Label, Labelled, Reading, Tagged
from mlm.text.tasks.matching import key_of, match_labels
from mlm.text.tasks.schemes import entity_types

KINDS = {"single": "one class", "multiple": "any number of classes", "number": "a number"}
MAX_CLASSES = 100_000

_FEW_CLASSES = 20
_DELIMITER = re.compile(r"[,;|]")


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
        if reading.label_kind not in (known := ["auto", *KINDS]):
            raise UserError(
                f"data.label_kind={reading.label_kind} is not known; {suggest(reading.label_kind, known)}"
            )
        given = given_names(reading)
        kind = _kind_of(examples, given) if reading.label_kind == "auto" else reading.label_kind
        if kind == "number":
            labels = cls(kind, ("score",))
        else:
            rows = _classes_of(examples, kind, given)
            labels = cls(kind, given or _sorted_names(name for row in rows for name in row))
            _check_count(labels, examples[0].place)
            _warn_of_twins(() if given else labels.names)
        if reading.label_kind == "auto" or not (given or kind == "number"):
            names = "" if kind == "number" else f" of these {len(labels.names):,}: {listed(labels.names)}"
            log.info(f"Each example has {KINDS[kind]}{names} (--config.data.label_kind={kind}).")
        return labels

    @classmethod
    def of_tags(cls, examples: Sequence[Tagged], reading: Reading) -> Self:
        """The tags to learn. For entities: O, then B- and I- of each type, whether or not both occur."""
        tags = dict.fromkeys(
            [*given_names(reading), *(tag for example in examples for tag in example.tags or ())]
        )
        if types := entity_types(tags):
            names = ("O", *(f"{prefix}-{name}" for name in types for prefix in "BI"))
        else:
            names = given_names(reading) or tuple(sorted(tags, key=lambda tag: (tag != "O", tag)))
        labels = cls("single", names)
        _check_count(labels, examples[0].place)
        log.info(f"Each word has one of {len(names):,} tags: {listed(names)}.")
        return labels

    def renamed(self, reading: Reading) -> Self:
        """With the names of `reading.labels` in the place of LABEL_0, LABEL_1 and so on."""
        given = given_names(reading)
        if not given or self.names != tuple(f"LABEL_{index}" for index in range(len(self.names))):
            return self
        if len(given) != len(self.names):
            raise UserError(
                f"data.labels has {len(given)} names, but the model has {len(self.names)} labels."
            )
        return dataclasses.replace(self, names=given)

    def encode(self, examples: Sequence[Labelled], reading: Reading) -> np.ndarray:
        """By kind: indices, [N] int32; flags, [N, C] float32; or numbers, [N] float32."""
        if self.kind == "number":
            return np.array([_number_of(example) for example in examples], np.float32)
        rows = _classes_of(examples, self.kind, self.renamed(reading).names)
        index = self._match(rows, examples, reading)
        if self.kind == "single":
            return np.array([index[name] for (name,) in rows], np.int32)
        flags = np.zeros((len(rows), len(self.names)), np.float32)
        for flag_row, row in zip(flags, rows, strict=True):
            flag_row[[index[name] for name in row]] = 1
        return flags

    def encode_tags(self, examples: Sequence[Tagged], reading: Reading) -> list[np.ndarray]:
        """For each example, the index of each word's tag, as int32."""
        rows = [example.tags or () for example in examples]
        index = self._match(rows, examples, reading)
        return [np.array([index[tag] for tag in row], np.int32) for row in rows]

    def _match(
        self, rows: Sequence[Sequence[str]], examples: Sequence[Labelled | Tagged], reading: Reading
    ) -> Mapping[str, int]:
        places: dict[str, str] = {}
        for row, example in zip(rows, examples, strict=True):
            for name in row:
                places.setdefault(name, example.place)
        return match_labels(places, self.renamed(reading).names, given_names(reading), self._said)


def given_names(reading: Reading) -> tuple[str, ...]:
    names = split_names(reading.labels)
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"data.labels has {listed(twice)} twice; name each class once.")
    return tuple(names)


def _kind_of(examples: Sequence[Labelled], given: Sequence[str]) -> str:
    if any(isinstance(example.label, tuple) for example in examples):
        return "multiple"
    cells = {example.label: example.place for example in reversed(examples) if isinstance(example.label, str)}
    cells.pop("", None)
    delimited = [cell for cell in cells if _DELIMITER.search(cell)]
    numbers = [cell for cell in cells if as_number(cell) is not None]
    if given:
        return "multiple" if delimited and not set(delimited) <= set(given) else "single"
    if delimited and all(re.fullmatch(r"[-+]?\d+(,\d+)?", cell) for cell in cells):
        raise _unclear_kind(cells[delimited[-1]], f"{delimited[-1]!r} could be a number or two classes")
    # A stray word among scores is a fault to report, not a reason to make each score a class.
    if 2 * len(numbers) > len(cells) and any(as_whole(cell) is None for cell in numbers):
        return "number"
    wholes = {whole for cell in cells if (whole := as_whole(cell)) is not None}
    if len(wholes) > _FEW_CLASSES and (min(wholes) not in (0, 1) or max(wholes) > 1.1 * len(wholes)):
        raise _unclear_kind(
            examples[0].place, f"the labels, {min(wholes)} to {max(wholes)}, could be classes or amounts"
        )
    parts = collections.Counter(part for cell in delimited for part in set(_split(cell)))
    if any(part in cells for part in parts):
        return "multiple"
    if any(count > 1 for count in parts.values()):
        raise _unclear_kind(cells[delimited[-1]], f"{listed(delimited[-1:])} could be one class or several")
    return "single"


def _unclear_kind(place: str, problem: str) -> UserError:
    return UserError(f"{place}: {problem}; set --config.data.label_kind to single, multiple or number.")


def _split(cell: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in _DELIMITER.split(cell) if part.strip())


def _classes_of(examples: Sequence[Labelled], kind: str, names: Sequence[str]) -> list[tuple[str, ...]]:
    if kind == "single":
        return [(_only_class(example, names),) for example in examples]
    whole_names = set(names)

    def classes(label: Label | None) -> tuple[str, ...]:
        if isinstance(label, tuple):
            return tuple(filter(None, label))
        return (label,) if label and label in whole_names else _split(label or "")

    rows = [classes(example.label) for example in examples]
    lengths = set(map(len, rows))
    are_binary = len(lengths) == 1 and all(as_whole(name) in (0, 1) for row in rows for name in row)
    # Such lists hold a flag for each class, unless [0, 1] could be two classes out of many.
    if are_binary and (max(lengths) > 2 or (lengths == {2} and len(names) <= 2)):
        return [tuple(str(index) for index, flag in enumerate(row) if as_whole(flag)) for row in rows]
    return rows


def _only_class(example: Labelled, names: Sequence[str]) -> str:
    label = (
        example.label[0] if isinstance(example.label, tuple) and len(example.label) == 1 else example.label
    )
    if not label or (label == "-" and label not in names):
        raise UserError(f"{example.place}: the label is missing; give one, or remove the example.")
    if isinstance(label, tuple):
        raise UserError(
            f"{example.place}: there are {len(label)} labels where one is expected; "
            "to train on several, set --config.data.label_kind=multiple."
        )
    return label


def _number_of(example: Labelled) -> float:
    number = as_number(example.label) if isinstance(example.label, str) else None
    if number is None or abs(number) > float(np.finfo(np.float32).max):
        raise UserError(
            f"{example.place}: the label {listed([str(example.label)])} is not a number such as 2.5; mend it."
        )
    return number


def _sorted_names(found: Iterable[str]) -> tuple[str, ...]:
    """Each class once, in its commonest spelling: numbers by size, then words by the alphabet."""
    spellings: dict[str, str] = {}
    for name, _ in collections.Counter(found).most_common():
        key = key_of(name)
        spellings.setdefault(key, name if as_whole(name) is None else key)

    def order(name: str) -> tuple[bool, float, str]:
        number = as_number(name)
        return number is None, number or 0.0, name.casefold()

    return tuple(sorted(spellings.values(), key=order))


def _warn_of_twins(names: Sequence[str]) -> None:
    known = set(names)
    if twins := [name for name in names if name[-1] in ".,;!" and name[:-1] in known]:
        log.warning(
            f"{listed([twins[0][:-1], twins[0]])} are taken as two classes; mend the file if they are one."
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
