"""A stream of records, and the means to tell from the first of them which column is which."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlm.errors import UserError
from mlm.text.columns import TEXT_NAMES, is_phrase
from mlm.text.records import Record
from mlm.text.tasks.cells import as_text, listed, text_in
from mlm.text.tasks.examples import Reading
from mlm.text.tasks.inputs import LINE, Input, find_inputs
from mlm.text.tasks.names import ID_NAMES, PAIR_NAMES, is_usual_name, plain_name

_LONGEST_CLASS = 40
_SETTINGS = ("column", "pair_column", "negative_column", "label_column")


class Table:
    """Iterate once for the records. Each column that is chosen is `taken`, and not offered again."""

    def __init__(self, origin: Input, records: Iterator[Record]) -> None:
        self.origin = origin
        self.sample = list(itertools.islice(records, origin.sample_size))
        self.columns = list(dict.fromkeys(name for record in self.sample for name in record.fields))
        self.taken: dict[str, list[str]] = {}
        self._aside: list[str] = []
        self._rest = records

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain(self.sample, self._rest)

    @property
    def is_plain(self) -> bool:
        return self.columns == [LINE]

    @property
    def is_headerless(self) -> bool:
        """Its columns are then called 1, 2 and so on."""
        return all(map(str.isdigit, self.columns))

    @property
    def free(self) -> list[str]:
        """The columns not yet taken, but for those that number or identify the records."""
        taken = {name for names in (self._aside, *self.taken.values()) for name in names}
        return [name for name in self.columns if name not in taken and not self._identifies(name)]

    def values(self, column: str) -> list[Any]:
        return [record.fields.get(column) for record in self.sample]

    def called(self, names: Iterable[str]) -> list[str]:
        return [column for column in self.free if plain_name(column) in names]

    def prose(self) -> list[str]:
        """The free columns that hold phrases, other than the few short ones that name classes."""
        return [column for column in self.free if self._is_prose(column)]

    def take(self, setting: str, *columns: str) -> list[str]:
        for other, taken in self.taken.items():
            if other != setting and (both := [name for name in columns if name in taken]):
                raise self.unclear(setting, f"{listed(both)} cannot be both data.{other} and data.{setting}")
        self.taken[setting] = list(columns)
        return list(columns)

    def set_aside(self, columns: Sequence[str]) -> None:
        """Keeps labels, which a file to predict on may have, from being taken for its text."""
        if list(columns) != self.free:
            self._aside = list(columns)

    def take_named(self, setting: str, wanted: str) -> list[str]:
        """The columns that a setting names, with commas between them; none if it is empty."""
        names = [wanted] if wanted in self.columns else wanted.split(",")
        return self.take(setting, *(self._named(setting, name) for name in names)) if wanted else []

    def find(self, setting: str, wanted: str, *guesses: Sequence[str]) -> str | None:
        """The column that the setting names, or else the first guess that is not empty, if it is one."""
        if wanted:
            return self.take(setting, self._named(setting, wanted))[0]
        best = next(filter(None, guesses), ())
        if len(best) > 1:
            raise self.unclear(setting, f"{listed(best)} could each be data.{setting}")
        return self.take(setting, *best)[0] if best else None

    def require(self, setting: str, what: str, wanted: str, *guesses: Sequence[str]) -> str:
        column = self.find(setting, wanted, *guesses)
        if column is None:
            raise self.unclear(setting, f"no column is clearly {what}")
        return column

    def find_id(self) -> str | None:
        return next(
            (column for name in ID_NAMES for column in self.columns if plain_name(column) == name), None
        )

    def choose_texts(
        self, reading: Reading, pair: bool | None, names: Sequence[str] = TEXT_NAMES
    ) -> list[str]:
        """The column of the text, or the two of a pair. `pair` says which is needed, if either is."""
        if self.is_plain:
            return [LINE, LINE] if pair else [LINE]
        if reading.pair_column and pair is False:
            raise UserError("data.pair_column is set, but the model takes one text; leave it empty.")
        first = self.find("column", reading.column)
        second = self.find("pair_column", reading.pair_column)
        if first is None and second is None:
            found = self.usual_pair() or self._two_in_prose(pair, names)
            if found and pair is False:
                raise self.unclear("column", f"{listed(found)} are a pair, but one text is needed")
            if found:
                return self.take("column", found[0]) + self.take("pair_column", found[1])
        if first is None:
            with_letters = [name for name in self.free if any(map(_has_letters, self.values(name)))]
            usual = [name for name in self.called(names) if name in with_letters]
            guesses = (self.called(["text"]), usual, self.prose(), with_letters, self.free)
            first = self.require("column", "the text", "", *guesses)
        if second is None and pair:
            partners = self.called([two for one, two in PAIR_NAMES if one == plain_name(first)])
            second = self.require("pair_column", "the second text of a pair", "", partners, self.prose())
        return [first] if second is None else [first, second]

    def texts(self, record: Record, columns: Sequence[str]) -> tuple[str, ...]:
        if not self.is_plain:
            return tuple(text_in(record, column) for column in columns)
        line = record.fields[LINE]
        if len(columns) == 1:
            if "\t" in line.strip():
                self.origin.say("lines with tabs are read whole; to read columns, add a header.", warn=True)
            return (line,)
        if line.count("\t") != 1 and line.strip():
            raise UserError(f"{record.place}: two texts are needed; put one tab between them.")
        return tuple(line.split("\t")) if line.strip() else ("", "")

    def announce(self, reading: Reading) -> None:
        """Says the choices that the settings did not make."""
        found = [name for name in _SETTINGS if self.taken.get(name) and not getattr(reading, name)]
        if found:
            choices = (f"{listed(self.taken[setting])} as data.{setting}" for setting in found)
            self.origin.say(f"reading {', '.join(choices)}.")
        most_words = 2 if len(self.columns) > 1 else 1
        is_wordy = any(len(name.split()) > most_words for name in self.columns)
        if is_wordy and not any(map(is_usual_name, self.columns)):
            self.origin.say("the first row is taken as a header; if it is not one, add one.", warn=True)

    def unclear(self, setting: str, problem: str) -> UserError:
        if self.is_plain:
            return UserError(
                f"{self.origin.path} is plain text, with no column for data.{setting}; "
                "give a .csv, .tsv, .jsonl or .parquet file."
            )
        return UserError(
            f"{self.origin.path}: {problem}. The columns are {listed(self.columns, 30)}; "
            f"choose with --config.data.{setting}=NAME."
        )

    def _named(self, setting: str, wanted: str) -> str:
        alike = [name for name in self.columns if name.strip().casefold() == wanted.strip().casefold()]
        if wanted not in self.columns and len(alike) != 1:
            raise self.unclear(setting, f"there is no column {wanted!r}")
        return wanted if wanted in self.columns else alike[0]

    def usual_pair(self) -> list[str]:
        for one, two in PAIR_NAMES:
            found = self.called([one]) + self.called([two])
            if len({plain_name(name) for name in found}) == len(found) == 2:
                return found
        return []

    def _two_in_prose(self, pair: bool | None, names: Sequence[str]) -> list[str]:
        prose = self.prose()
        return prose if len(prose) == 2 and (pair or (pair is None and not self.called(names))) else []

    def _is_prose(self, column: str) -> bool:
        texts = [value[:1000] for value in self.values(column) if isinstance(value, str) and value.strip()]
        are_classes = 2 * len(set(texts)) <= len(texts) and all(len(text) <= _LONGEST_CLASS for text in texts)
        return 2 * sum(map(is_phrase, texts)) > len(texts) and not are_classes

    def _identifies(self, column: str) -> bool:
        if plain_name(column) in (*ID_NAMES, "unnamed0") or column.casefold().endswith(("_id", " id")):
            return True
        # A data frame writes its index first, without a name.
        if column != "1" or len(self.columns) < 3 or len(self.sample) < 3:
            return False
        counted = [str(row) for row in range(len(self.sample) + 1)]
        return self.values(column) in (counted[:-1], counted[1:])


def read_tables(source: str, reading: Reading, *, needs_columns: bool) -> Iterator[Table]:
    """A table for each file of `source` that has any records."""
    for origin in find_inputs(source, reading.encoding):
        table = Table(origin, origin.records(needs_columns=needs_columns))
        if table.sample:
            yield table


def id_in(record: Record, column: str | None, otherwise: int) -> str:
    name = as_text(record.fields.get(column), column, record.place).strip() if column else ""
    return name or str(otherwise)


def _has_letters(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value[:1000]))
