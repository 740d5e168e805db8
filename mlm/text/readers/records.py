"""The rows of JSON, JSONL, CSV, TSV, xlsx and Parquet files, each with the place it came from."""

import csv
import io
import itertools
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from mlm.errors import UserError, listed
from mlm.text.readers.dialects import (
    SAMPLE_ROWS,
    Dialect,
    Row,
    find_dialect,
    find_header,
    named_rows,
    split_rows,
)
from mlm.text.readers.parquet import ParquetRow, parquet_rows
from mlm.text.readers.sources import format_of
from mlm.text.readers.streams import SAMPLE_CHARACTERS, ReadStats, read_lines, reading, stream_start

MAX_JSON_CHARACTERS = 256_000_000
MAX_UNPACKED_BYTES = 2_000_000_000
MAX_RECORD_CHARACTERS = 64_000_000
LINE_LIMIT = MAX_RECORD_CHARACTERS + 2
"""The `limit` to read a record's line with: it leaves room for a byte-order mark and the line's end."""

_NOT_SPACE = re.compile(r"\S")
_TOO_LONG = f"a record may hold {MAX_RECORD_CHARACTERS:,} characters at most"
_ONE_A_LINE = "JSONL has one object on each line; `jq -c '.[]'` makes that from a JSON array."

Lines = Iterable[tuple[int, str]]
"""Each with its number."""


class SheetCell(str):
    """The text of a number, a date, a flag or a blank in a workbook. It keeps the `value`, to write back."""

    value: object

    def __new__(cls, value: object) -> Self:
        cell = super().__new__(cls, "" if value is None else value)
        cell.value = value
        return cell


_BLANK = SheetCell(None)


class Record(NamedTuple):
    fields: Mapping[str, Any]
    file: Path | str
    """Or the name of a data set."""
    line: int
    """Where it starts, counted from 1 in `unit`s."""
    unit: str = "line"
    separator: str = ""

    @property
    def place(self) -> str:
        """The file and line, for messages."""
        return f"{self.file}, {self.unit} {self.line}"

    def peek(self, column: str) -> Any:
        """A value, to see if it is text or a list. Parquet's numbers and times stay unread, as None."""
        is_skipped = isinstance(self.fields, ParquetRow) and column in self.fields.scalars
        return None if is_skipped else self.fields.get(column)


def read_records(
    path: Path, *, encoding: str = "utf-8", stats: ReadStats | None = None, wanted: Collection[str] = ()
) -> Iterator[Record]:
    """Streams the rows of a file. The `wanted` names of columns help to find its header."""
    stats = stats or ReadStats()
    match format_of(path):
        case "jsonl":
            return _jsonl_records(read_lines(path, encoding, stats, limit=LINE_LIMIT), path, stats)
        case "csv" | "tsv" as kind:
            usual = "," if kind == "csv" else "\t"
            dialect = find_dialect(list(stream_start(path, encoding)), path, usual, wanted)
            return table_records(read_lines(path, encoding, stats, limit=LINE_LIMIT), path, dialect, stats)
        case "xlsx":
            start = list(itertools.islice(rows := _sheet_rows(path, wanted, stats), SAMPLE_ROWS))
            header, numbered = find_header(start, path, wanted), enumerate(itertools.chain(start, rows), 1)
            return _records(numbered, Record({}, path, 0, "row"), header, stats)
        case "parquet":
            return (Record(row, path, at, "row") for at, row in enumerate(parquet_rows(path, stats), 1))
    raise UserError(f"{path} has no columns; give a .jsonl, .csv, .tsv, .xlsx or .parquet file.")


def whole(lines: Lines, path: Path) -> Iterator[tuple[int, str]]:
    """Refuses a line that came in parts."""
    for number, line in lines:
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {_TOO_LONG}. Split it, or save it as plain text.")
        yield number, line


def json_records(lines: Lines, path: Path, first_line: str, stats: ReadStats) -> Iterator[Record]:
    """Reads one document, such as SQuAD's, unless the name or the first line shows a record on each line."""
    line = first_line.strip()
    is_complete = line.endswith("}") and len(first_line) < SAMPLE_CHARACTERS - 1
    is_document = line.startswith("[") or (line.startswith("{") and not is_complete)
    if is_document and not re.search(r"\.(jsonl|ndjson)", path.name.lower()):
        return _whole_json_records(lines, path)
    return _jsonl_records(lines, path, stats)


def _whole_json_records(lines: Lines, path: Path) -> Iterator[Record]:
    """The items of an array, or else the object. Several may follow each other, as `jq` prints them."""
    joined, decoder, items, end = io.StringIO(), json.JSONDecoder(strict=False), [], 0
    for _, line in lines:
        if joined.write(line) and joined.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{path} is JSON of over {MAX_JSON_CHARACTERS:,} characters; save it as JSONL.")
    text = joined.getvalue()
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            items += value if isinstance(value, list) else [value]
    except RecursionError as error:
        raise UserError(f"{path}: the JSON is nested too deeply; flatten it.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); mend it.") from error
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise UserError(f'{path}, item {number}: not an object; write each as {{"text": ...}}.')
        yield Record(item, path, number, "item")


def _jsonl_records(lines: Lines, path: Path, stats: ReadStats) -> Iterator[Record]:
    decode = json.JSONDecoder(strict=False).decode  # Lets a raw tab stand inside a string.
    for number, line in whole(lines, path):
        if not line.strip():
            stats.dropped["blank lines"] += 1
            continue
        try:
            value = decode(line.rstrip("\n"))
        except RecursionError as error:
            raise UserError(f"{path}, line {number}: the JSON is nested too deeply; flatten it.") from error
        except ValueError as error:
            cause = re.sub(r"line 1 | \(char \d+\)", "", str(error))
            raise UserError(f"{path}, line {number}: not valid JSON ({cause}). {_ONE_A_LINE}") from error
        if not isinstance(value, dict | str):
            raise UserError(f"{path}, line {number}: not an object. {_ONE_A_LINE}")
        yield Record(value if isinstance(value, dict) else {"text": value}, path, number)


def table_records(lines: Lines, path: Path, dialect: Dialect, stats: ReadStats) -> Iterator[Record]:
    """Streams the rows of a CSV or TSV file."""
    blank = Record({}, path, 0, separator=dialect.separator)
    return _records(_rows(lines, path, dialect), blank, dialect.header, stats)


def _records(
    rows: Iterable[tuple[int, Row]], blank: Record, header: int | None, stats: ReadStats
) -> Iterator[Record]:
    names: list[str] = []
    titles, fewest, first = header or 0, 0, None
    for number, cells in rows:
        # A data frame of one column writes an empty text as "".
        if not (joined := "".join(cells).strip()) and not (len(names) == len(cells) == 1 and blank.separator):
            stats.dropped["blank lines"] += 1
        elif titles:
            titles -= 1
            stats.dropped["rows above the header"] += 1
        elif header is not None and first is None:
            first = joined.casefold()
            names = [cell.strip() or f"Unnamed: {at}" for at, cell in enumerate(cells)]
            fewest = max(at + 1 for at, cell in enumerate(cells) if cell.strip())
            if len(set(names)) < len(names):
                twice = next(name for name in names if names.count(name) > 1)
                raise UserError(f"{blank.file}, {blank.unit} {number}: two columns are called {twice!r}.")
        elif fewest > 1 and joined.casefold() == first:
            stats.dropped["repeated headers"] += 1
        else:
            if not names:
                names, fewest = [str(at + 1) for at in range(len(cells))], len(cells)
            if blank.separator and (len(cells) < fewest or "".join(cells[len(names) :]).strip()):
                raise UserError(
                    f"{blank.file}, line {number}: expected {len(names)} cells separated by "
                    f"{blank.separator!r}, found {len(cells)}. Quote a cell that holds one or a line break."
                )
            fields = dict(
                zip(
                    names,
                    itertools.chain(cells, itertools.repeat("" if blank.separator else _BLANK)),
                    strict=False,
                )
            )
            yield Record(fields, blank.file, number, blank.unit, blank.separator)


def _rows(lines: Lines, path: Path, dialect: Dialect) -> Iterator[tuple[int, Row]]:
    first_line, row_lines, seen = 1, list[str](), set[str]()

    def noting() -> Iterator[str]:
        size = 0
        for _, line in whole(lines, path):
            size = len(line) + (size if row_lines else 0)
            if size > MAX_RECORD_CHARACTERS:
                raise csv.Error(_TOO_LONG)
            row_lines.append(line)
            yield line

    def is_row(line: str, cells: Row) -> bool:
        """Two stray quotes pair up into valid CSV, and so swallow the rows between them."""
        own = line.rstrip("\n").split(dialect.separator)
        beside = ((a, b) for a, b in zip(own, cells, strict=False) if "\n" not in b and a != b)
        return len(own) == len(cells) > 1 and all(
            a in seen or (a.isdigit() and b.isdigit()) for a, b in beside
        )

    try:
        for cells in split_rows(noting(), dialect.separator, dialect.quoted, strict=True):
            if len(row_lines) > 1 and all(is_row(line, cells) for line in row_lines if line.strip()):
                raise csv.Error(
                    f"it joins {len(row_lines)} lines that each look like a row; if not, use JSONL"
                )
            if first_line < SAMPLE_ROWS:
                seen.update(cell for cell in cells if len(cell) < 40)
            yield first_line, cells if row_lines[0].strip() else []
            first_line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        cause = "text follows it" if "expected after" in str(error) else error
        raise UserError(
            f"{path}, line {first_line}: a quote in this row is not properly closed ({cause}). "
            'If it is part of the text, double it ("") and put the cell in quotes.'
        ) from error


def _sheet_rows(path: Path, wanted: Collection[str], stats: ReadStats) -> Iterator[Row]:
    """As its CSV export: the one visible sheet, or the one with known names if all others are shorter."""
    import openpyxl

    with reading(path), path.open("rb") as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes; save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # About styles, which are of no concern.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            starts = {sheet.title: list(itertools.islice(_cells_of(sheet), SAMPLE_ROWS)) for sheet in visible}
            sizes = {title: size for title, rows in starts.items() if (size := sum(map(any, rows)))}
            least = min((sizes[title] for title in sizes if named_rows(starts[title], wanted)), default=0)
            if len(found := [title for title in sizes if sizes[title] >= least]) > 1:
                raise UserError(f"{path} has tables on the sheets {listed(found)}; hide all but one.")
            if len(sizes) > 1:
                stats.dropped[f"sheets other than {listed(found)}"] += len(sizes) - 1
            for title in found:
                yield from _cells_of(book[title], max(map(len, starts[title])))
        except (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged, protected or not xlsx ({error}); save it again.") from error


def _cells_of(sheet: Any, width: int = 0) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers state too few rows, and the rest would be lost.
    for values in sheet.iter_rows(values_only=True):
        cells = [unescape(x) if isinstance(x, str) else _BLANK if x is None else SheetCell(x) for x in values]
        yield cells + [_BLANK] * (width - len(cells))
