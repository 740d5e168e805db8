"""Files, standard input and TFDS data sets, each opened as lines or as records."""

import dataclasses
import functools
import itertools
import json
import re
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from mlm.console import log
from mlm.errors import UserError
from mlm.text.dialects import SEPARATORS, Dialect, guess_dialect, split_rows
from mlm.text.records import (
    LINE_LIMIT,
    Lines,
    Record,
    jsonl_records,
    read_records,
    table_records,
    whole_lines,
)
from mlm.text.sources import find_files, format_of
from mlm.text.streams import Tally, check_encoding, decode_lines, read_lines, read_start
from mlm.text.tasks.names import is_usual_name
from mlm.text.tasks.whole_json import is_whole_json, read_whole_json
from mlm.text.tfds import is_tfds, read_tfds

PIPE = "-"
LINE = ""
"""The one column of plain text."""

_STS_ROW = re.compile(r"main-\w+\t[^\t]*\t\d{4}\w*\t\d+\t[\d.]+\t")
_STS_COLUMNS = ("genre", "file", "year", "id", "score", "sentence1", "sentence2")

Example = TypeVar("Example")


@dataclasses.dataclass
class Input:
    """One file. Its subclasses stand for what is not a file."""

    path: Path
    encoding: str
    said: set[str]
    """Shared by the files of a source, so that a hundred shards make one remark."""

    sample_size = 200
    """How many records may be read ahead to learn the layout."""

    @property
    def format(self) -> str:
        return format_of(self.path)

    @functools.cached_property
    def start(self) -> list[str]:
        """The first lines that may be looked at without consuming them."""
        return read_start(self.path, self.encoding)

    def lines(self) -> Lines:
        return read_lines(self.path, self.encoding, Tally(), limit=LINE_LIMIT)

    def whole_lines(self) -> Lines:
        """Numbered lines, without their ends."""
        return ((number, line.removesuffix("\n")) for number, line in whole_lines(self.lines(), self.path))

    def records(self, *, needs_columns: bool) -> Iterator[Record]:
        """Plain text has the one column `LINE`, unless it has a header or the caller `needs_columns`."""
        tally = Tally()
        yield from self._records(needs_columns, tally)
        for doubt in tally.doubts:
            self.say(doubt, warn=True)
        if tally.dropped:
            counts = ", ".join(f"{what} ({count:,})" for what, count in tally.dropped.items())
            self.say(f"not counted as records: {counts}.")

    def class_names(self, column: str) -> list[str]:
        """The names of a column's numbered classes, which Hugging Face keeps in a Parquet file's schema."""
        if self.format != "parquet":
            return []
        import pyarrow.parquet  # Slow to import.

        try:
            notes = json.loads(pyarrow.parquet.read_schema(self.path).metadata[b"huggingface"])
            feature = notes["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]]
        except (LookupError, TypeError, ValueError, AttributeError):
            return []

    def say(self, remark: str, *, warn: bool = False) -> None:
        if remark not in self.said:
            self.said.add(remark)
            named = remark if remark.startswith(str(self.path)) else f"{self.path.name}: {remark}"
            (log.warning if warn else log.info)(named)

    def _records(self, needs_columns: bool, tally: Tally) -> Iterator[Record]:
        if self.format == "parquet":
            return read_records(self.path, tally=tally)
        first = next((line for line in self.start if line.strip()), "")
        if _STS_ROW.match(first):
            return self._sts_records()
        if self.format == "jsonl" or (self.format == "text" and is_json(first)):
            if is_whole_json(first) and not re.search(r"\.(jsonl|ndjson)", self.path.name.lower()):
                return read_whole_json(self.lines(), self.path)
            return jsonl_records(self.lines(), self.path, tally)
        if self.format != "text":
            return read_records(self.path, encoding=self.encoding, tally=tally)
        if dialect := self._dialect(first, needs_columns):
            return table_records(self.lines(), self.path, dialect, tally)
        return (Record({LINE: line}, self.path, number) for number, line in self.whole_lines())

    def _dialect(self, first: str, needs_columns: bool) -> Dialect | None:
        """The layout of a table whose name does not say that it is one."""
        for separator in SEPARATORS:
            cells = next(split_rows([first[:10_000]], separator, quoted=True), [])
            # In prose, unlike a header, a space follows a comma.
            is_header = len(cells) > 1 and f"{separator} " not in first and any(map(is_usual_name, cells))
            if is_header and all(len(name.split()) <= 2 for name in cells):
                dialect = guess_dialect(self.start, separator)
                return dataclasses.replace(dialect, separator=separator, has_header=True, width=len(cells))
        return guess_dialect(self.start, "\t") if needs_columns and "\t" in first else None

    def _sts_records(self) -> Iterator[Record]:
        """The STS Benchmark's own release has no header, and some rows go on to credit their sources."""
        for number, line in self.whole_lines():
            cells = line.split("\t")
            if len(cells) >= len(_STS_COLUMNS):
                yield Record(dict(zip(_STS_COLUMNS, cells, strict=False)), self.path, number)
            elif line.strip():
                raise UserError(
                    f"{self.path}, line {number}: expected {len(_STS_COLUMNS)} cells separated by tabs, "
                    f"found {len(cells)}; mend the row."
                )


class Pipe(Input):
    """Standard input, which is read once and never further than the record that is asked for."""

    sample_size = 1

    @functools.cached_property
    def _stream(self) -> Lines:
        return decode_lines(sys.stdin.buffer, self.path, self.encoding, limit=LINE_LIMIT)

    @functools.cached_property
    def start(self) -> list[str]:
        return [line for _, line in itertools.islice(self._stream, 1)]

    def lines(self) -> Lines:
        return itertools.chain(enumerate(self.start, 1), self._stream)


@dataclasses.dataclass
class DataSet(Input):
    """A split of a TFDS data set."""

    source: str

    @property
    def format(self) -> str:
        return "tfds"

    def _records(self, needs_columns: bool, tally: Tally) -> Iterator[Record]:
        return read_tfds(self.source)


def find_inputs(source: str, encoding: str, also: Container[str] = ()) -> list[Input]:
    encoding = check_encoding(encoding)
    said: set[str] = set()
    if source == PIPE:
        return [Pipe(Path("standard input"), encoding, said)]
    if is_tfds(source):
        return [DataSet(Path(source), encoding, said, source)]
    return [Input(path, encoding, said) for path in find_files(source, also)]


def is_json(first_line: str) -> bool:
    return bool(re.match(r'\s*\{\s*("[^"]*"\s*:|$)', first_line))


def not_empty(examples: Iterable[Example], source: str) -> Iterator[Example]:
    is_empty = True
    for example in examples:
        is_empty = False
        yield example
    if is_empty:
        raise UserError(f"{'standard input' if source == PIPE else source} holds no examples.")
