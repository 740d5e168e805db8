"""The classes that a model tells apart, and how a file's labels map onto them."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.tasks.label_kinds import KINDS, kind_of, shares_of
from mlm.tasks.label_matching import key_of, match_labels
from mlm.tasks.tag.schemes import entities, entity_types, is_bare, respeller
from mlm.text.readers.cells import as_number, as_whole, split_names
from mlm.text.readers.columns import listed
from mlm.text.readers.examples import Labelled, Reading, Tagged

MAX_CLASSES = 100_000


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
        kind = kind_of(examples, given) if reading.label_kind == "auto" else reading.label_kind
        if kind == "number":
            labels = cls(kind, ("score",))
        else:
            rows = shares_of(examples, kind, given)
            labels = cls(kind, given or _sorted_names(rows, examples))
            _check_count(labels, examples[0].place)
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
        if (types := entity_types(tags)) and not any(map(is_bare, tags)):
            if not reading.labels:
                found = [[name for name, _, _ in entities(example.tags or ())] for example in examples]
                types = sorted(_sorted_names(found, examples))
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
        """Indices, [N] int32; for several classes or soft labels, [N, C] float32; or numbers, [N] float32."""
        if self.kind == "number":
            return np.array([_number_of(example) for example in examples], np.float32)
        rows = shares_of(examples, self.kind, self.renamed(reading).names)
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


def given_names(reading: Reading) -> tuple[str, ...]:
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
