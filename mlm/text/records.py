"""The rows of JSONL, CSV, TSV and Parquet files, each with the place it came from."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm.errors import UserError
from mlm.text.dialects import Dialect, guess_dialect, split_rows
from mlm.text.sources import format_of
from mlm.text.streams import Tally, read_lines, read_start, reading, size_of

MAX_RECORD_CHARACTERS = 64_000_000
LINE_LIMIT = MAX_RECORD_CHARACTERS + 2
"""The `limit` to read a record's line with: it leaves room for a byte-order mark and the line's end."""

_PARQUET_BATCH_BYTES = 1 << 22
_TOO_LONG = f"a record may hold {MAX_RECORD_CHARACTERS:,} characters at most"
_ONE_OBJECT_A_LINE = "JSONL has one object on each line; `jq -c '.[]'` makes that from a JSON array."

Lines = Iterable[tuple[int, str]]
"""Each with its number."""


class Record(NamedTuple):
    fields: dict[str, Any]
    file: Path | str
    """Or the name of a data set."""
    line: int
    """Where it starts, counted from 1 in `unit`s."""
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


def read_records(
    path: Path, *, encoding: str = "utf-8", tally: Tally | None = None, needed: Sequence[str] | None = None
) -> Iterator[Record]:
    """Streams the rows of a file. Given the `needed` columns, a reader may leave out the others."""
    tally = tally or Tally()
    match format_of(path):
        case "jsonl":
            return jsonl_records(read_lines(path, encoding, tally, limit=LINE_LIMIT), path, tally)
        case "csv" | "tsv" as kind:
            dialect = guess_dialect(read_start(path, encoding), "," if kind == "csv" else "\t")
            return table_records(read_lines(path, encoding, tally, limit=LINE_LIMIT), path, dialect, tally)
        case "parquet":
            return _read_parquet(path, needed, tally)
    raise UserError(f"{path} has no columns; give a .jsonl, .csv, .tsv or .parquet file.")


def whole_lines(lines: Lines, path: Path) -> Iterator[tuple[int, str]]:
    """Refuses a line that came in parts."""
    for number, line in lines:
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {_TOO_LONG}. Split it, or save it as plain text.")
        yield number, line


def jsonl_records(lines: Lines, path: Path, tally: Tally) -> Iterator[Record]:
    decode = json.JSONDecoder(strict=False).decode  # Lets a raw tab stand inside a string.
    for number, line in whole_lines(lines, path):
        if not line.strip():
            tally.dropped["blank lines"] += 1
            continue
        try:
            value = decode(line)
        except RecursionError as error:
            raise UserError(f"{path}, line {number}: the JSON is nested too deeply; flatten it.") from error
        except ValueError as error:
            cause = (
                f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise UserError(
                f"{path}, line {number}: not valid JSON ({cause}). {_ONE_OBJECT_A_LINE}"
            ) from error
        if not isinstance(value, dict | str):
            raise UserError(f"{path}, line {number}: not an object. {_ONE_OBJECT_A_LINE}")
        yield Record(value if isinstance(value, dict) else {"text": value}, path, number)


def table_records(lines: Lines, path: Path, dialect: Dialect, tally: Tally) -> Iterator[Record]:
    header = None
    names = [str(position + 1) for position in range(dialect.width)]
    fewest = dialect.width
    for index, (number, cells) in enumerate(_filled_rows(lines, path, dialect, tally)):
        if index < dialect.title_rows:
            tally.dropped["rows above the header"] += 1
        elif index == dialect.title_rows and dialect.has_header:
            header = cells
            names = [cell.strip() or str(position + 1) for position, cell in enumerate(cells)]
            fewest = max(position + 1 for position, cell in enumerate(cells) if cell.strip())
            if len(set(names)) < len(names):
                twice = next(name for name in names if names.count(name) > 1)
                raise UserError(f"{path}, line {number}: two columns are called {twice!r}; rename one.")
        elif cells == header:
            tally.dropped["repeated headers"] += 1
        elif len(cells) < fewest or "".join(cells[len(names) :]).strip():
            raise UserError(
                f"{path}, line {number}: expected {len(names)} cells separated by {dialect.separator!r}, "
                f"found {len(cells)}. Put quotes around a cell that holds the separator or a line break."
            )
        else:
            yield Record(dict(zip(names, cells, strict=False)), path, number)


def _filled_rows(lines: Lines, path: Path, dialect: Dialect, tally: Tally) -> Iterator[tuple[int, list[str]]]:
    first_line = 1
    row_lines: list[str] = []

    def noting() -> Iterator[str]:
        size = 0
        for _, line in whole_lines(lines, path):
            size = len(line) + (size if row_lines else 0)
            if size > MAX_RECORD_CHARACTERS:
                raise csv.Error(_TOO_LONG)
            row_lines.append(line)
            yield line

    try:
        for cells in split_rows(noting(), dialect.separator, dialect.quoted, strict=True):
            if len(row_lines) > 1 and _each_line_is_a_row(row_lines, cells, dialect.separator):
                tally.doubt(
                    f"{path}, line {first_line}: a quote joins {len(row_lines)} lines that each look like "
                    'a row. If it is part of the text, double it ("") and put the cell in quotes.'
                )
            if "".join(cells).strip():
                yield first_line, cells
            else:
                tally.dropped["blank lines"] += 1
            first_line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {first_line}: a quote in this row is not properly closed ({error}). "
            'If it is part of the text, double it ("") and put the cell in quotes.'
        ) from error


def _each_line_is_a_row(lines: list[str], cells: list[str], separator: str) -> bool:
    """Spots two stray quotes that pair up into valid CSV, and so swallow the rows between them."""
    numeric = [cell.strip().isdigit() for cell in cells]
    rows = ([cell.strip().isdigit() for cell in line.split(separator)] for line in lines if line.strip())
    return len(cells) > 1 and all(row == numeric for row in rows)


def _read_parquet(path: Path, needed: Sequence[str] | None, tally: Tally) -> Iterator[Record]:
    import pyarrow.parquet  # Slow to import, and most corpora do without it.

    number, bytes_before = 0, tally.bytes_read
    # Given a URL, Arrow would reach the bucket with a client and credentials of its own.
    with reading(path), path.open("rb") as source:
        try:
            # With a buffer, a row group is read page by page and not whole.
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            rows, size = file.metadata.num_rows, size_of(path)
            batch_rows = min(1024, 1 + _PARQUET_BATCH_BYTES * rows // size)
            for batch in file.iter_batches(batch_rows, columns=needed, use_threads=False):
                for fields in batch.to_pylist():
                    number += 1
                    yield Record(fields, path, number, "row")
                tally.bytes_read = bytes_before + size * number // rows
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(
                f"{path} is damaged, cut short or not Parquet ({error}); get a fresh copy."
            ) from error
