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
from mlm.text.readers.dialects import SEPARATORS, find_dialect, named_rows, split_rows
from mlm.text.readers.examples import Reading
from mlm.text.readers.parquet import open_parquet
from mlm.text.readers.records import (
    LINE_LIMIT,
    Lines,
    Record,
    json_records,
    read_records,
    table_records,
    whole,
)
from mlm.text.readers.sources import find_files, format_of
from mlm.text.readers.streams import ReadStats, check_encoding, decode_lines, read_lines, stream_start
from mlm.text.readers.tfds import is_tfds, read_tfds

PIPE = "-"
LINE = ""
"""The one column of plain text."""
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__\S+")

_STS_ROW = re.compile(r"main-\w+\t[^\t]*\t\d{4}\w*\t\d+\t[\d.]+\t")
_STS_COLUMNS = ("genre", "file", "year", "id", "score", "sentence1", "sentence2")

Example = TypeVar("Example")


@dataclasses.dataclass
class Input:
    """One file. Its subclasses stand for what is not a file."""

    path: Path
    reading: Reading
    said: set[str]
    """Shared by the files of a source, so that a hundred shards make one remark."""

    sample_size = 200
    """How many records may be read ahead to learn the layout."""

    @property
    def format(self) -> str:
        """The format that the name promises."""
        return format_of(self.path)

    @functools.cached_property
    def start(self) -> list[str]:
        """The first lines that may be looked at without consuming them."""
        return list(stream_start(self.path, self.reading.encoding))

    def lines(self) -> Lines:
        """Numbered lines, with their ends."""
        return read_lines(self.path, self.reading.encoding, ReadStats(), limit=LINE_LIMIT)

    def whole_lines(self) -> Lines:
        """Numbered lines, without their ends."""
        return ((number, line.removesuffix("\n")) for number, line in whole(self.lines(), self.path))

    def records(self, *, needs_columns: bool) -> Iterator[Record]:
        """Plain text has the one column `LINE`, unless it has a header or the caller `needs_columns`."""
        stats = ReadStats()
        yield from self._records(needs_columns, stats)
        if stats.dropped:
            counts = ", ".join(f"{what} ({count:,})" for what, count in stats.dropped.items())
            self.say(f"not counted as records: {counts}.")

    def class_names(self, column: str) -> list[str]:
        """The names of a column's numbered classes, which Hugging Face keeps in a Parquet file's schema."""
        if self.format != "parquet":
            return []
        try:
            with open_parquet(self.path) as file:
                feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            names = [str(name) for name in feature["names"]]
        except (LookupError, TypeError, ValueError, AttributeError):
            return []
        if not any("," in name for name in names):
            self.reading.remembered.setdefault("labels", ",".join(names))
        return names

    def say(self, remark: str, *, warn: bool = False) -> None:
        """Logs a remark about the file, once for a source."""
        if remark not in self.said:
            self.said.add(remark)
            named = remark if remark.startswith(str(self.path)) else f"{self.path.name}: {remark}"
            (log.warning if warn else log.info)(named)

    def _records(self, needs_columns: bool, stats: ReadStats) -> Iterator[Record]:
        wanted = self.reading.columns
        first = "" if self.format in ("parquet", "xlsx") else next(filter(str.strip, self.start), "")
        if _STS_ROW.match(first):
            return self._sts_records()
        if self.format == "jsonl" or (self.format == "text" and is_json(first)):
            return json_records(self.lines(), self.path, first, stats)
        if self.format in ("text", "tsv") and FASTTEXT_LABEL.search(first):
            return self._fasttext_records(with_blanks=not needs_columns)
        if self.format != "text":
            return read_records(self.path, encoding=self.reading.encoding, stats=stats, wanted=wanted)
        if _is_header(first, wanted) or ("\t" in first and (needs_columns or self.reading.column)):
            dialect = find_dialect(self.start, self.path, "\t", wanted)
            return table_records(self.lines(), self.path, dialect, stats)
        return (Record({LINE: line}, self.path, number) for number, line in self.whole_lines())

    def _fasttext_records(self, *, with_blanks: bool) -> Iterator[Record]:
        for number, line in self.whole_lines():
            labels, text = " ".join(FASTTEXT_LABEL.findall(line)), FASTTEXT_LABEL.sub("", line).strip()
            if labels or text or with_blanks:
                yield Record({"label": labels or None, "text": text}, self.path, number)

    def _sts_records(self) -> Iterator[Record]:
        """The STS Benchmark's own release has no header, and some rows go on to credit their sources."""
        for number, line in self.whole_lines():
            cells = line.split("\t")
            if len(cells) >= len(_STS_COLUMNS):
                yield Record(dict(zip(_STS_COLUMNS, cells, strict=False)), self.path, number)
            elif line.strip():
                raise UserError(f"{self.path}, line {number}: expected 7 cells, found {len(cells)}.")


class Pipe(Input):
    """Standard input, which is read once and never further than the record that is asked for."""

    sample_size = 1

    @functools.cached_property
    def _stream(self) -> Lines:
        return decode_lines(sys.stdin.buffer, self.path, self.reading.encoding, limit=LINE_LIMIT)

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

    def _records(self, needs_columns: bool, stats: ReadStats) -> Iterator[Record]:
        return read_tfds(self.source)


def find_inputs(source: str, reading: Reading, also: Container[str] = ()) -> list[Input]:
    """What a source names: files, standard input or a data set."""
    reading, said = dataclasses.replace(reading, encoding=check_encoding(reading.encoding)), set[str]()
    if source == PIPE:
        return [Pipe(Path("standard input"), reading, said)]
    if is_tfds(source):
        return [DataSet(Path(source), reading, said, source)]
    return [Input(path, reading, said) for path in find_files(source, also)]


def _is_header(line: str, wanted: list[str]) -> bool:
    """Of a file whose name does not say that it is a table. In prose, a space follows a comma."""
    rows = (next(split_rows([line[:10_000]], x, quoted=True), []) for x in SEPARATORS if f"{x} " not in line)
    return any(
        len(row) > 1 and all(x.count(" ") < 2 for x in row) and named_rows([row], wanted) for row in rows
    )


def is_json(first_line: str) -> bool:
    """Whether a line opens a JSON object."""
    return bool(re.match(r'\s*\{\s*("[^"]*"\s*:|$)', first_line))


def not_empty(examples: Iterable[Example], source: str) -> Iterator[Example]:
    """Passes the examples on, and raises if there were none."""
    is_empty = True
    for example in examples:
        is_empty = False
        yield example
    if is_empty:
        raise UserError(f"{'standard input' if source == PIPE else source} holds no examples.")
