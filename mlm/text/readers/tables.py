"""A stream of records, and the rules that say which column is which: see docs/reference/task_files.md."""

import itertools
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from mlm.errors import UserError, listed
from mlm.text.readers.cells import as_number, as_text, text_in
from mlm.text.readers.columns import ID_NAMES, PAIR_NAMES, TEXT_NAMES, has_letters, is_phrase, plain_name
from mlm.text.readers.examples import COLUMN_SETTINGS, Reading
from mlm.text.readers.inputs import LINE, Input, find_inputs
from mlm.text.readers.records import Record

_LONGEST_CLASS = 40
_SAMPLE_BYTES = 20_000_000
_FOOTER_ROWS = 5
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|average|mean|median|count)(:|\W+\d+( \w+)?\)?)?")

Rule = Collection[str] | Callable[[], list[str]]
"""Known names, or a test of the cells, which is put off so that Parquet columns are not read in vain."""


class Table:
    """Iterate once for the records. Each column that is chosen is `taken`, and not offered again."""

    def __init__(self, origin: Input, records: Iterator[Record]) -> None:
        self.origin, self.reading, self._rest = origin, origin.reading, records
        self.sample = list(_first_few(records, origin.sample_size))
        self.columns = list(dict.fromkeys(name for record in self.sample for name in record.fields))
        self.is_plain = self.columns == [LINE]
        self.is_headerless = all(map(str.isdigit, self.columns))  # They are called 1, 2 and so on.
        self.aside: list[str] = []  # Labels, which a file to predict on may have, and must not be its text.
        self._noted, self._firsts = Counter[str](), dict[str, str]()
        numbered = {str(at): name for at, name in enumerate(self.columns, 1)}
        self.taken = {each: self._named(getattr(self.reading, each), numbered) for each in COLUMN_SETTINGS}
        remembered, self._last = self.reading.remembered, deque[Record](maxlen=_FOOTER_ROWS)
        # In a file of another width, the numbers of columns mean others.
        if not self.is_headerless or remembered.get("width") == str(len(self.columns)):
            for setting in COLUMN_SETTINGS:
                names = self._named(remembered[setting], {}) if setting in remembered else []
                if not getattr(self.reading, setting) and not set(names) & set(self._in_use):
                    self.taken[setting] = names

    def __iter__(self) -> Iterator[Record]:
        for record in itertools.chain(self.sample, self._rest):
            self._last.append(record)
            if self.reading.on_record:
                self.reading.on_record(record)
            yield record
        for what, count in self._noted.items():
            self.origin.say(f"{what}: {count:,}; the first is {self._firsts[what]}.", warn=True)

    def refuse_totals(self, text: str, value: str) -> None:
        """Once a spreadsheet has been read, raises if one of its last rows sums up the others."""
        for record in self._last if self.origin.format in ("csv", "tsv", "xlsx") else ():
            first, words, amount = (record.fields[name].strip() for name in (self.columns[0], text, value))
            is_named = (_TOTAL.fullmatch(first) or _TOTAL.fullmatch(words)) and not amount[:1].isalpha()
            others = (x.fields[value].strip() for x in self.sample if x is not record)
            is_bare = not words and as_number(amount) is not None and amount not in others
            if (is_named or is_bare) and as_number(amount) not in (0, 1):
                raise UserError(f"{record.place}: this row looks like a total; remove it, or move it up.")

    def note(self, what: str, record: Record) -> None:
        """Counts a kind of record, to be reported after the last."""
        self._noted[what] += 1
        self._firsts.setdefault(what, record.place)

    def free(self) -> list[str]:
        """The columns not yet taken, but for those that have no name or identify the records."""
        used = self._in_use + self.aside
        return [name for name in self.columns if name not in used and not self._is_id(name)]

    def values(self, column: str) -> list[Any]:
        """A column's values in the sample."""
        return [record.fields.get(column) for record in self.sample]

    def peek(self, column: str) -> list[Any]:
        """As `values`, for one who looks only for texts and lists."""
        return [record.peek(column) for record in self.sample]

    def called(self, *names: Collection[str]) -> list[str]:
        """The free columns that have one of these names."""
        return [column for column in self.free() if any(plain_name(column) in tier for tier in names)]

    def prose(self) -> list[str]:
        """The free columns that hold phrases."""
        return list(filter(self._is_prose, self.free()))

    def find_all(self, setting: str, *rules: Rule) -> list[str]:
        """The columns that the user or else the model names, or those of the first rule that gives any."""
        if (wanted := getattr(self.reading, setting)) and not self.taken[setting]:
            raise self.unclear(setting, f"there is no column {wanted!r}")
        if both := [name for name in self.taken[setting] if self._in_use.count(name) > 1]:
            raise self.unclear(setting, f"{listed(both)} cannot be both data.{setting} and another column")
        found = (rule() if callable(rule) else self.called(rule) for rule in rules)
        self.taken[setting] = self.taken[setting] or next(filter(None, found), [])
        return self.taken[setting]

    def find(self, setting: str, *rules: Rule) -> str | None:
        """As `find_all`, for one column at most."""
        if len(found := self.find_all(setting, *rules)) > 1:
            raise self.unclear(setting, f"{listed(found)} could each be data.{setting}")
        return found[0] if found else None

    def require(self, setting: str, what: str, *rules: Rule) -> str:
        """As `find`, for exactly one column, which holds `what`."""
        if (column := self.find(setting, *rules)) is None:
            raise self.unclear(setting, f"no column is clearly {what}")
        return column

    def find_id(self, names: Iterable[str] = ID_NAMES) -> str | None:
        """The column with the first of these names that the file has."""
        return next((column for name in names for column in self.columns if plain_name(column) == name), None)

    def class_names(self, column: str) -> list[str]:
        """For the numbers in a column: the user's, or else the file's own, or else the remembered ones."""
        own = [] if self.reading.labels else self.origin.class_names(column)
        return own or self.reading.classes

    def known_pair(self) -> list[str]:
        """The two free columns that are named as a pair, or none."""
        found = ((self.called([one]), self.called([two])) for one, two in PAIR_NAMES)
        return next((ones + twos for ones, twos in found if len(ones) == len(twos) == 1), [])

    def choose_texts(self, pair: bool | None, names: Sequence[str] = TEXT_NAMES) -> list[str]:
        """The column of the text, or the two of a pair. `pair` says which is needed, if either is."""
        if self.is_plain:
            lines = [line.strip().split("\t") for line in self.values(LINE) if line.strip()]
            is_tabbed = bool(lines) and min(map(len, lines)) > 1
            if is_tabbed and not pair and (pair is False or not all(map(is_phrase, itertools.chain(*lines)))):
                raise UserError(f"{self.origin.path} has tabs; number its text: --config.data.column=1.")
            return [LINE] * (1 + bool(pair or is_tabbed))
        if self.reading.pair_column and pair is False:
            raise UserError("data.pair_column is set, but the model takes one text; leave it empty.")
        if not (self.find("column") or self.find("pair_column")):
            both = self.known_pair() or (self.prose() if self.is_headerless else [])
            if len(both) == 2 and pair is False:
                raise self.unclear("column", f"{listed(both)} are a pair, but one text is needed")
            if len(both) == 2:
                self.taken |= {"column": both[:1], "pair_column": both[1:]}
        first = self.require("column", "the text", ["text"], lambda: self._texts(names))
        if pair:
            partners = [two for one, two in PAIR_NAMES if one == plain_name(first)]
            self.require("pair_column", "the second text of a pair", partners, self.prose)
        return [first, *(self.find_all("pair_column")[:1] if pair is not False else ())]

    def texts(self, record: Record, columns: Sequence[str]) -> tuple[str, ...]:
        """A record's texts in these columns; in plain text, around its tab."""
        if not self.is_plain or len(columns) == 1:
            return tuple(text_in(record, column) for column in columns)
        if (line := record.fields[LINE]).count("\t") != 1 and line.strip():
            raise UserError(f"{record.place}: two texts are needed; put one tab between them.")
        return tuple(line.split("\t")) if line.strip() else ("", "")

    def announce(self) -> None:
        """Remembers the choices, unless they go by order, and says those that no setting made."""
        found = []
        for setting, names in () if self.is_plain else self.taken.items():
            is_set = getattr(self.reading, setting)
            if names and (is_set or not self.is_headerless):
                self.reading.remembered.setdefault(setting, ",".join(names))
            if is_set and self.is_headerless:
                self.reading.remembered.setdefault("width", str(len(self.columns)))
            if names and not is_set:
                found.append(f"{listed(names)} as data.{setting}")
        if found:
            self.origin.say(f"reading {', '.join(found)}.")

    def unclear(self, setting: str, problem: str) -> UserError:
        """The refusal that lists the columns and the flag to set."""
        if self.is_plain:
            cure = "give a .csv, .tsv, .xlsx, .jsonl or .parquet file"
            return UserError(f"{self.origin.path} is plain text, with no column for data.{setting}; {cure}.")
        second = ", and a second text with --config.data.pair_column=NAME" * (setting == "column")
        return UserError(
            f"{self.origin.path}: {problem}. The columns are {listed(self.columns, 30)}; "
            f"choose with --config.data.{setting}=NAME{second}."
        )

    @property
    def _in_use(self) -> list[str]:
        return list(itertools.chain(*self.taken.values()))

    def _named(self, wanted: str, aliases: dict[str, str]) -> list[str]:
        """The columns that a setting lists; none unless the file has them all."""
        spelled = aliases | {name.strip().casefold(): name for name in self.columns}
        spelled |= {name: name for name in self.columns}
        names = [wanted] if wanted in spelled else wanted.split(",")
        found = [spelled.get(name) or spelled.get(name.strip().casefold(), "") for name in names]
        return found if all(found) else []

    def _texts(self, names: Sequence[str]) -> list[str]:
        def worded(columns: list[str]) -> list[str]:
            return [name for name in columns if any(map(has_letters, self.peek(name)))]

        named = worded(self.called(names))
        found = list(filter(self._is_prose, named)) or named + self.prose()
        return found or worded(self.free()) or self.free()

    def _is_prose(self, column: str) -> bool:
        """Whether it holds phrases, other than the few short ones that name classes."""
        texts = [value[:1000] for value in self.peek(column) if isinstance(value, str) and value.strip()]
        are_classes = 2 * len(set(texts)) <= len(texts) and all(len(text) <= _LONGEST_CLASS for text in texts)
        return 2 * sum(map(is_phrase, texts)) > len(texts) and not are_classes

    def _is_id(self, column: str) -> bool:
        if column == "1" and len(self.columns) > 2 and len(self.sample) > 2:  # A data frame's index.
            counted = [str(row) for row in range(len(self.sample) + 1)]
            return self.values(column) in (counted[:-1], counted[1:])
        return plain_name(column) in ID_NAMES or bool(
            re.search(r"(?i)[_ ]id$|^Unnamed: \d|^__index_", column)
        )


def _first_few(records: Iterator[Record], count: int) -> Iterator[Record]:
    size = 0
    for record in itertools.islice(records, count):
        yield record
        if isinstance(record.fields, dict):  # Those of Parquet hold nothing yet.
            size += sum(map(sys.getsizeof, record.fields.values()))
        if size > _SAMPLE_BYTES:
            return


def read_tables(source: str, reading: Reading, *, needs_columns: bool) -> Iterator[Table]:
    """A table for each file of `source` that has any records."""
    tables = (Table(each, each.records(needs_columns=needs_columns)) for each in find_inputs(source, reading))
    return (table for table in tables if table.sample)


def id_in(record: Record, column: str | None, otherwise: int) -> str:
    """A record's own id, or `otherwise` if it has none."""
    name = as_text(record.fields.get(column), column, record.place).strip() if column else ""
    return name or str(otherwise)
