"""The rows of an Excel workbook, as its CSV export would have them."""

import itertools
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mlm.errors import UserError
from mlm.text.readers.columns import listed
from mlm.text.readers.dialects import SAMPLE_ROWS, Row, named_rows
from mlm.text.readers.streams import ReadStats, reading

MAX_UNPACKED_BYTES = 2_000_000_000


def sheet_rows(path: Path, wanted: Collection[str], stats: ReadStats) -> Iterator[Row]:
    """Reads the one visible sheet with cells, or the one with known names if all others are shorter."""
    import openpyxl

    with reading(path), path.open("rb") as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes; save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # About styles, which are of no concern.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            starts = {sheet.title: list(itertools.islice(_rows(sheet), SAMPLE_ROWS)) for sheet in visible}
            sizes = {title: size for title, rows in starts.items() if (size := sum(map(any, rows)))}
            least = min((sizes[title] for title in sizes if named_rows(starts[title], wanted)), default=0)
            if len(found := [title for title in sizes if sizes[title] >= least]) > 1:
                raise UserError(f"{path} has tables on the sheets {listed(found)}; hide all but one.")
            if len(sizes) > 1:
                stats.dropped[f"sheets other than {listed(found)}"] += len(sizes) - 1
            for title in found:
                yield from _rows(book[title], max(map(len, starts[title])))
        except (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged, protected or not xlsx ({error}); save it again.") from error


def _rows(sheet: Any, width: int = 0) -> Iterator[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers state too few rows, and the rest would be lost.
    for values in sheet.iter_rows(values_only=True):
        cells = ["" if value is None else unescape(str(value)) for value in values]
        yield cells + [""] * (width - len(cells))
