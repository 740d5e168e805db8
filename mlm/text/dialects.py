"""Working out from its start how a CSV or TSV file is laid out."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from mlm.text.columns import TEXT_NAMES

SEPARATORS = ",\t;|"
MAX_TITLE_ROWS = 10

_NO_SEPARATOR = "\uffff"
_SAMPLE_ROWS = 1000
_ENOUGH_AGREEMENT = 0.8
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


@dataclasses.dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    """Whether quotes enclose cells, as in CSV, or are part of the text, as in most TSV."""
    title_rows: int
    """Rows above the header, empty ones aside."""
    has_header: bool
    width: int
    agreement: float
    """The share of the sampled rows that are `width` cells wide."""


def split_rows(
    lines: Iterable[str], separator: str, quoted: bool, *, strict: bool = False
) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)  # Callers limit whole rows.
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    # Spaces may come between a separator and an opening quote.
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


def guess_dialect(lines: Sequence[str], usual_separator: str) -> Dialect:
    """Keeps the separator that the file's name promises, unless another gives a better table.

    >>> dialect = guess_dialect(["Reviews of 2024\\n", "id;text\\n", "1;Good, if slow.\\n"], ",")
    >>> dialect.separator, dialect.title_rows
    (';', 1)
    """
    usual = _with_separator(lines, usual_separator)
    others = [_with_separator(lines, separator) for separator in SEPARATORS if separator != usual_separator]
    tables = [
        dialect
        for dialect in (usual, *others)
        if dialect.width > 1 and dialect.agreement >= _ENOUGH_AGREEMENT
    ]
    return max(tables, key=lambda table: (table.has_header, -table.title_rows, table.width), default=usual)


def _with_separator(lines: Sequence[str], separator: str) -> Dialect:
    quoted = _measure(lines, separator, quoted=True)
    if separator != "\t":
        return quoted
    literal = _measure(lines, separator, quoted=False)
    return quoted if quoted.agreement > literal.agreement or _written_with_quoting(lines) else literal


def _written_with_quoting(lines: Sequence[str]) -> bool:
    """Whether a TSV file comes from a spreadsheet or a data frame, which quote cells as in CSV."""
    if lines and all(_QUOTED_CELL.fullmatch(cell.strip()) for cell in lines[0].split("\t")):
        return True
    cells = [cell.strip() for line in lines for cell in line.split("\t") if '"' in cell]
    return all(map(_QUOTED_CELL.fullmatch, cells)) and any('""' in cell for cell in cells)


def _measure(lines: Sequence[str], separator: str, *, quoted: bool) -> Dialect:
    filled = (row for row in split_rows(lines, separator, quoted) if "".join(row).strip())
    rows = list(itertools.islice(filled, _SAMPLE_ROWS)) or [[]]
    titles = len(list(itertools.takewhile(_could_be_title, rows)))
    if titles > MAX_TITLE_ROWS or titles == len(rows) or not _could_be_header(rows[titles]):
        titles = 0
    if titles + 1 < len(rows) and _groups_columns(rows[titles], rows[titles + 1]):
        titles += 1
    first, *rest = rows[titles:]
    agreement = sum(len(row) == len(first) for row in rest) / len(rest) if rest else 0.0
    if titles and agreement < _ENOUGH_AGREEMENT and not _names_text(first):
        # Not a title after all: the header of one column, in which some rows hold a separator.
        titles, first, agreement = 0, rows[0], 0.0
    if len(first) == 1 and _names_text(first):
        separator = _NO_SEPARATOR  # With one column, a comma can only be part of the text.
    has_header = _could_be_header(first) and not _is_like_the_rest(first, rest)
    return Dialect(separator, quoted, titles, has_header, len(first), agreement)


def _names_text(row: list[str]) -> bool:
    return any(cell.strip().casefold() in TEXT_NAMES for cell in row)


def _is_like_the_rest(row: list[str], rest: list[list[str]]) -> bool:
    """Whether a first row that could be a header is rather data: all phrases, or one with its label."""
    words = [len(cell.split()) for cell in row]
    if _names_text(row) or max(words, default=0) < 2:
        return False
    others = (other for other in rest if other != row)
    return min(words) > 2 or any(
        cell == below != "" for other in others for cell, below in zip(row, other, strict=False)
    )


def _could_be_title(row: list[str]) -> bool:
    return not _names_text(row) and not "".join(row[1:]).strip()


def _groups_columns(row: list[str], below: list[str]) -> bool:
    """Whether `row` is the upper half of a header, in which a spreadsheet's merged cells leave gaps."""
    return not all(row[1:]) and not _names_text(row) and all(cell.strip().isidentifier() for cell in below)


def _could_be_header(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    has_prose = any(len(cell) > 80 or (" " in cell and cell.endswith((".", "!"))) for cell in cells)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return _names_text(row) or not (has_prose or 2 * numbers >= len(cells))
