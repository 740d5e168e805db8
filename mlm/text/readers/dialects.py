"""Finding a table's separator and its header, by the rules of docs/reference/task_files.md."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from mlm.errors import UserError
from mlm.text.readers.columns import has_letters, listed
from mlm.text.readers.names import HEADER_NAMES, plain_name

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 1000
MAX_TITLE_ROWS = 10

_NO_SEPARATOR = "\uffff"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')

Row = list[str]


class Dialect(NamedTuple):
    separator: str
    quoted: bool  # Whether quotes enclose cells, as in CSV, or are part of the text, as in most TSV.
    header: int | None  # Its index among the rows that are not empty.


def split_rows(lines: Iterable[str], separator: str, quoted: bool, *, strict: bool = False) -> Iterator[Row]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    # Spaces may come between a separator and an opening quote.
    rows = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    while True:
        limit = csv.field_size_limit(2**31 - 1)  # Callers limit whole rows. This setting is the process's.
        try:
            row = next(rows, None)
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        yield row


def find_dialect(lines: Sequence[str], path: Path, usual: str, wanted: Collection[str]) -> Dialect:
    """Takes the separator that shows most known names, or else the one that gives rows of one width.

    >>> find_dialect(["Reviews of 2024\\n", "id;text\\n", "1;Good, if slow.\\n"], Path("a.csv"), ",", ())
    Dialect(separator=';', quoted=True, header=1)
    """
    quoted = {each: each != "\t" or _is_quoted_tsv(lines) for each in dict.fromkeys(usual + SEPARATORS)}
    rows = {x: list(itertools.islice(split_rows(lines, x, quoted[x]), SAMPLE_ROWS)) for x in quoted}
    known = {each: max(named_rows(rows[each], wanted).values(), default=(0, 0)) for each in rows}
    even = [each for each in rows if _is_table(rows[each])]
    separator = max(rows, key=lambda each: (known[each], each in even, each == "\t" and each in even))
    header = find_header(rows[separator], path, wanted)
    if header is None and separator != "\t" and separator in even:
        # In prose, unlike a table, a space follows each comma.
        is_prose = not any(re.search(rf"{re.escape(separator)}(\S| *\d+$)", line) for line in lines)
        if is_prose or len(even) > 1:
            raise UserError(f"{path}: it is not clear that {separator!r} separates columns; add a header.")
    if header is not None and len(_filled(rows[separator])[header]) == 1:
        return Dialect(_NO_SEPARATOR, quoted[usual], header)  # A comma can only be part of the text.
    return Dialect(separator, quoted[separator], header)


def named_rows(rows: Sequence[Row], wanted: Collection[str]) -> dict[int, tuple[int, int]]:
    """For each row near the top that has known names: how many, the `wanted` ones double, and its width."""
    filled, wanted, found = _filled(rows), set(map(plain_name, wanted)), {}
    for index, row in enumerate(filled[: MAX_TITLE_ROWS + 1]):
        names = [plain_name(cell) for cell in _unrepeated(filled, index) if has_letters(cell)]
        count = sum(2 if name in wanted else name in HEADER_NAMES for name in names)
        if count > (index > 0 and any(map(_is_sentence, row))) and row not in filled[:index]:
            found[index] = (count, _width(row))
    return found


def find_header(rows: Sequence[Row], path: Path, wanted: Collection[str]) -> int | None:
    """The header's index among the rows that are not empty, or None if the first of them is data."""
    filled, named = _filled(rows), named_rows(rows, wanted)
    if not filled:
        return None
    runs = (len(list(run)) for has_text, run in itertools.groupby(rows, _has_text) if has_text)
    after_gap = set(itertools.accumulate(runs, initial=0))
    # Below the first row, a lone name could be a record, unless it is set off from a title.
    set_off = {
        index: (count, width)
        for index, (count, width) in named.items()
        if index in after_gap or min(count, width) > 1 or all(_width(row) < width for row in filled[:index])
    }
    best = [index for index in set_off if set_off[index] == max(set_off.values())]
    if len(best) == 1:
        return best[0]
    if wanted and all(map(str.isdigit, wanted)) and not best:
        return 0 if _is_header(filled) else None
    widest = max(range(len(filled[: MAX_TITLE_ROWS + 1])), key=lambda index: _width(filled[index]))
    if not named and widest and _is_header(filled[widest:]):
        return widest
    if not named and (answer := _is_header(filled)) is not None:
        return 0 if answer else None
    raise UserError(
        f"{path}: it is not clear whether the row {listed(filled[max(named, default=0)])} is the header. "
        "If it is, name the text's column with --config.data.column=NAME and remove any rows above it; if "
        "there is none, number the column: --config.data.column=1."
    )


def _is_header(rows: Sequence[Row]) -> bool | None:
    """Whether a first row without known names is unlike the rest; None if the file does not show."""
    first = [cell.strip() for cell in rows[0]]
    columns = itertools.zip_longest(*(row for row in rows if row != rows[0]), fillvalue="")
    below = [column for cell, column in zip(first, columns, strict=False) if cell]
    cells = list(filter(None, first))
    if cells == [str(at) for at in range(len(cells))] and any(has_letters(column[0]) for column in below):
        return True  # As a data frame without names writes it.
    if len(_unrepeated(rows, 0)) < len(cells) or not all(map(has_letters, cells)):
        return False
    if any(not any(map(has_letters, column)) for column in below):
        return True
    if any(map(_is_sentence, cells)):
        return False
    is_unlike = (2 * len(set(x)) < len(x) or 2 * sum(map(_is_sentence, x)) > len(x) for x in below)
    return (len(cells) > 1 and any(is_unlike)) or None


def _unrepeated(rows: Sequence[Row], index: int) -> Row:
    """The cells of a row that do not come again in their column, as a label would."""
    others = [row for row in rows[index + 1 :] if row != rows[index]]
    cells = [(at, cell) for at, cell in enumerate(rows[index]) if cell.strip()]
    return [cell for at, cell in cells if not any(row[at : at + 1] == [cell] for row in others)]


def _is_sentence(cell: str) -> bool:
    return len(cell) > 40 or len(cell.split()) > 3 or cell.rstrip().endswith(tuple(".!?。\uff01\uff1f"))


def _has_text(row: Row) -> bool:
    return any(map(str.strip, row))


def _filled(rows: Iterable[Row]) -> list[Row]:
    return list(filter(_has_text, rows))


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_table(rows: Sequence[Row]) -> bool:
    widths = Counter(map(len, _filled(rows)))
    return any(width > 1 and 2 * count > widths.total() for width, count in widths.items())


def _is_quoted_tsv(lines: Sequence[str]) -> bool:
    """Whether it comes from a spreadsheet or a data frame, which quote cells as in CSV."""
    uneven = [len(set(map(len, _filled(split_rows(lines, "\t", quoted))))) for quoted in (True, False)]
    cells = [cell.strip() for line in lines for cell in line.split("\t") if '"' in cell]
    is_escaped = all(map(_QUOTED_CELL.fullmatch, cells)) and any('""' in cell for cell in cells)
    is_all_quoted = all(_QUOTED_CELL.fullmatch(x.strip()) for x in "".join(lines[:1]).split("\t"))
    return uneven[0] < uneven[1] or is_escaped or is_all_quoted
