"""Writes rows as CSV, TSV, JSONL, Parquet or xlsx. In a spreadsheet, text stays text."""

import contextlib
import csv
import datetime
import decimal
import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.text.readers.records import SheetCell

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARACTERS = 1_048_575, 16_384, 32_767  # Excel's, less a header.

_ROWS_AT_ONCE = 1_024
_COMPATIBLE = ({"int", "float"}, {"int", "large"})
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+]\d*[.,]?\d*([eE][-+]?\d+)?%?")
# XML has no place for these characters, and a text that spells their escape must have it escaped.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

Row = Mapping[str, Any]
_Blocks = Callable[[], Iterator[list[list[Any]]]]


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"--out={path} must name a file that ends in one of {', '.join(_WRITERS)}.")


def write_rows(path: Path, rows: Iterable[Row], last: Iterable[str] = ()) -> int:
    """Writes the file whole or not at all, and returns its number of rows. The columns `last` come last.

    A late row may bring a new column, so all wait in a temporary file.
    """
    check_ending(path)
    last, names, count = list(last), dict[str, Any](), 0
    with files.atomically(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        for count, row in enumerate(rows, 1):
            names |= row
            if path.suffix.lower() == ".xlsx":
                _check_fits_a_sheet(row, count, len(names))
            pickle.dump({name: x.value if isinstance(x, SheetCell) else x for name, x in row.items()}, spool)
        columns = [*(name for name in names if name not in last), *last]

        def blocks() -> Iterator[list[list[Any]]]:
            spool.seek(0)
            for first in range(0, count, _ROWS_AT_ONCE):
                some = (pickle.load(spool) for _ in range(min(_ROWS_AT_ONCE, count - first)))
                yield [[row.get(name) for name in columns] for row in some]

        try:
            _WRITERS[path.suffix.lower()](draft, columns, blocks)
        except UnicodeEncodeError as error:
            raise UserError(f"{path} was not written: a cell holds half of a surrogate pair.") from error
    return count


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _write_separated(path: Path, columns: list[str], blocks: _Blocks) -> None:
    guarded = 0

    def cell(value: Any) -> str:
        nonlocal guarded
        is_formula = _FORMULA.match(text := _as_text(value)) and not _SIGNED_NUMBER.fullmatch(text)
        guarded += bool(is_formula)
        return "'" + text if is_formula else text

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix.lower() == ".csv" else "\t")
        writer.writerow(map(cell, columns))
        writer.writerows(map(cell, row) for block in blocks() for row in block)
    if guarded:
        log.info(
            f"A spreadsheet would take {guarded:,} cells for formulas, so they begin with an apostrophe; "
            ".xlsx, .jsonl and .parquet keep them as they are."
        )


def _write_jsonl(path: Path, columns: list[str], blocks: _Blocks) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in (row for block in blocks() for row in block):
            values = (None if isinstance(x, float) and not math.isfinite(x) else x for x in row)
            file.write(
                json.dumps(dict(zip(columns, values, strict=True)), ensure_ascii=False, default=str) + "\n"
            )


def _write_parquet(path: Path, columns: list[str], blocks: _Blocks) -> None:
    """A column whose values have no one type becomes text."""
    import pyarrow.parquet

    def widened(field: Any, values: Iterable[Any]) -> Any:
        # Arrow would take a 5 among dates for a time, and round a large whole number among fractions.
        kinds[field.name] |= {_kind_of(value) for value in values if value is not None}
        with contextlib.suppress(pyarrow.ArrowException, OverflowError):
            if len(kinds[field.name]) < 2 or any(kinds[field.name] == pair for pair in _COMPATIBLE):
                own = pyarrow.schema([field.with_type(pyarrow.array(values).type)])
                return pyarrow.unify_schemas([pyarrow.schema([field]), own], promote_options="permissive")[0]
        mixed.add(field.name)
        return field

    kinds = {name: set[str]() for name in columns}
    fields, mixed = [pyarrow.field(name, pyarrow.null()) for name in columns], set[str]()
    for block in blocks():
        fields = list(map(widened, fields, zip(*block, strict=True)))
    mixed |= {field.name for field in fields if "struct<>" in str(field.type)}  # Parquet has no empty group.
    schema = pyarrow.schema(x.with_type(pyarrow.string()) if x.name in mixed else x for x in fields)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for block in blocks():
            arrays = [
                [None if x is None else _as_text(x) for x in values] if name in mixed else list(values)
                for name, values in zip(columns, zip(*block, strict=True), strict=True)
            ]
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def _kind_of(value: Any) -> str:
    return "large" if isinstance(value, int) and abs(value) > 2**53 else type(value).__name__


def _check_fits_a_sheet(row: Row, number: int, columns: int) -> None:
    cure = "write .csv, .jsonl or .parquet instead"
    if number > MAX_SHEET_ROWS or columns > MAX_SHEET_COLUMNS:
        raise UserError(f"a sheet holds {MAX_SHEET_ROWS:,} rows and {MAX_SHEET_COLUMNS:,} columns; {cure}.")
    for name, value in row.items():
        if len(_for_xml(_as_text(value))) > MAX_CELL_CHARACTERS:
            raise UserError(
                f"{name!r} in row {number:,} is over a cell's {MAX_CELL_CHARACTERS:,} characters; {cure}."
            )


def _for_xml(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _write_xlsx(path: Path, columns: list[str], blocks: _Blocks) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet("Results")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        is_number = (
            isinstance(value, int | float | decimal.Decimal) and abs(float(value)) < 1e15
        )  # Excel's digits.
        is_time = isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", None)
        if is_number or is_time or value is None or value == "":
            return None if value == "" else value
        text = WriteOnlyCell(sheet, _for_xml(_as_text(value)))
        text.data_type = "s"  # Or one that begins with = would be a formula.
        return text

    sheet.append(list(map(cell, columns)))
    for row in (row for block in blocks() for row in block):
        sheet.append(list(map(cell, row)))
    book.save(path)


_WRITERS = {
    ".csv": _write_separated,
    ".tsv": _write_separated,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
