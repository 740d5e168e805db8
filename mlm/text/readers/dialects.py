"""Finding a table's separator and its header, by the rules of docs/reference/task_files.md."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from mlm.errors import UserError, listed
from mlm.text.readers.columns import BAD_NAMES, GOOD_NAMES, HEADER_NAMES, has_letters, plain_name

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 1000
MAX_TITLE_ROWS = 10

_NO_SEPARATOR = "\uffff"
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')

Row = list[str]


class Dialect(NamedTuple):
    separator: str
    quoted: bool  # Whether quotes enclose cells, as in CSV, or are part of the text, as in most TSV.
    header: int | None  # Its index among the rows that are not empty.


def split_rows(lines: Iterable[str], separator: str, quoted: bool, *, strict: bool = False) -> Iterator[Row]:
    """Splits lines into cells, however long those are."""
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
    even = [each for each in rows if _evenness(rows[each])]
    separator = max(rows, key=lambda x: (known[x], _evenness(rows[x]), x == "\t" and x in even))
    header = find_header(rows[separator], path, wanted)
    if header is None and separator != "\t" and separator in even:
        # In prose a space follows each comma, and no line opens or ends with a label.
        tabular = re.compile(rf"^(\d+|__label__\S+) *[{separator}]|[{separator}](\S| *\d+$)")
        if len(even) > 1 or not any(map(tabular.search, lines)):
            raise UserError(f"{path}: it is not clear that {separator!r} separates columns; add a header.")
    if header is not None and len(_filled(rows[separator])[header]) == 1:
        return Dialect(_NO_SEPARATOR, quoted[usual], header)  # A comma can only be part of the text.
    return Dialect(separator, quoted[separator], header)


def named_rows(rows: Sequence[Row], wanted: Collection[str]) -> dict[int, tuple[int, int]]:
    """For each row near the top that has known names: how many, the `wanted` ones double, and its width."""
    rows, wanted, found = _filled(rows), set(map(plain_name, wanted)), {}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        names = [plain_name(x) for x, below in _above(row, rows[index:]) if has_letters(x) and x not in below]
        count = sum(2 if name in wanted else name in HEADER_NAMES for name in names)
        count += 2 * all({*names} & {*side} for side in (GOOD_NAMES, BAD_NAMES))  # Alone, each is a label.
        if count > any(map(_is_sentence, row)) and _folded(row) not in map(_folded, rows[:index]):
            found[index] = (count, _width(row))
    return found


def find_header(rows: Sequence[Row], path: Path, wanted: Collection[str]) -> int | None:
    """The header's index among the rows that are not empty, or None if the first of them is data."""
    if not (filled := _filled(rows)):
        return None
    named, top = named_rows(filled, wanted), range(min(len(filled), MAX_TITLE_ROWS + 1))
    index = max(named, key=named.__getitem__) if named else max(top, key=lambda at: _width(filled[at]))
    count, width = named.get(index, (0, 0))
    if not named and not _is_header(filled[index:]):
        index = 0
    is_clear = list(named.values()).count((count, width)) < 2 and _is_title(rows, index, min(count, width))
    if any(map(str.isdigit, wanted)) and not (is_clear and width > 1):
        return 0 if _is_header(filled, by_numbers=True) else None
    if count < 2:  # It could be a title itself.
        before_data = itertools.takewhile(lambda at: not _recurs(filled[at], filled[at:]), top[index:])
        is_clear &= not any(_evenness(filled[at:]) and _is_header(filled[at:]) for at in [*before_data][1:])
    if is_clear and (answer := bool(named) or _is_header(filled[index:])) is not None:
        return index if answer else None
    raise UserError(
        f"{path}: it is not clear whether the row {listed(filled[index])} is the header. Remove any rows "
        "above the header, and name the text's column with --config.data.column=NAME; if there is no header, "
        "number the column: --config.data.column=1."
    )


def _is_title(rows: Sequence[Row], header: int, names: int) -> bool:
    """Whether no row above the `header` could be a record. One name alone needs a gap to set it off."""
    filled, places = _filled(rows), [at for at, row in enumerate(rows) if _has_text(row)]
    has_gap, below = places[header] > places[header - 1] + 1, filled[header + 1 :]
    shapes = [[(has_letters(x), _is_sentence(x)) for x in row] for row in filled[: header + 2]]
    return not any(
        _recurs(row, below) or (not has_gap and (names == 1 or shape in shapes[header + 1 :]))
        for row, shape in zip(filled[:header], shapes, strict=False)
        if _width(row) >= _width(filled[header])
    )


def _is_header(rows: Sequence[Row], *, by_numbers: bool = False) -> bool | None:
    """Whether a first row without known names is unlike the rest; None if the file does not show."""
    cells = _above(rows[0], rows)
    if all(x == str(at) for at, (x, _) in enumerate(cells)) and any(has_letters(x[0]) for _, x in cells if x):
        return True  # As a data frame without names writes it.
    if any(cell in below or not has_letters(cell) for cell, below in cells):
        return False
    over_numbers = any(any(below) and not any(map(_is_worded, below)) for x, below in cells if _is_worded(x))
    if by_numbers:
        return over_numbers
    is_unlike = over_numbers or any(2 * len(set(below) - {""}) < sum(map(bool, below)) for _, below in cells)
    if any(map(_is_sentence, rows[0])):  # A record, or the questions of a form.
        return None if is_unlike and len(cells) > 1 else False
    is_unlike |= any(2 * sum(map(_is_sentence, below)) > len(below) for _, below in cells)
    return over_numbers or (is_unlike and len(cells) > 1) or None


def _above(row: Row, rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """Each cell of `row` that is not empty, with its column in the other `rows`."""
    folded = _folded(row)
    others = [other for other in rows if _folded(other) != folded]
    columns = ([x[at].strip() if at < len(x) else "" for x in others] for at in range(len(row)))
    return [(cell.strip(), column) for cell, column in zip(row, columns, strict=True) if cell.strip()]


def _recurs(row: Row, rows: Sequence[Row]) -> bool:
    """Whether a cell comes again in its column, as a label would."""
    return any(cell in below for cell, below in _above(row, rows))


def _is_worded(cell: str) -> bool:
    return has_letters(cell) and not _DATE.match(cell)


def _is_sentence(cell: str) -> bool:
    return len(cell) > 40 or len(cell.split()) > 3 or cell.rstrip().endswith(tuple(".!?。\uff01\uff1f"))


def _folded(row: Row) -> str:
    return "\n".join(row).casefold()


def _has_text(row: Row) -> bool:
    return any(map(str.strip, row))


def _filled(rows: Iterable[Row]) -> list[Row]:
    return list(filter(_has_text, rows))


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _evenness(rows: Sequence[Row]) -> int:
    """How many rows have one and the same number of columns, if most do."""
    widths = Counter(map(len, _filled(rows)))
    return sum(count for width, count in widths.items() if width > 1 and 2 * count > widths.total())


def _is_quoted_tsv(lines: Sequence[str]) -> bool:
    """Whether it comes from a spreadsheet or a data frame, which quote cells as in CSV."""
    uneven = [len(set(map(len, _filled(split_rows(lines, "\t", quoted))))) for quoted in (True, False)]
    cells = [cell.strip() for line in lines for cell in line.split("\t") if '"' in cell]
    is_escaped = all(map(_QUOTED_CELL.fullmatch, cells)) and any('""' in cell for cell in cells)
    is_all_quoted = all(_QUOTED_CELL.fullmatch(x.strip()) for x in "".join(lines[:1]).split("\t"))
    return uneven[0] < uneven[1] or is_escaped or is_all_quoted
