"""Sentences to score: single ones, or pairs of which one is acceptable and the other is not."""

from collections.abc import Iterator
from typing import NamedTuple

from mlm.errors import UserError
from mlm.text.readers.cells import as_text, text_in
from mlm.text.readers.columns import BAD_NAMES, GOOD_NAMES
from mlm.text.readers.examples import Reading
from mlm.text.readers.inputs import not_empty
from mlm.text.readers.tables import Table, read_tables

_PHENOMENON_NAMES = (("phenomenon",), ("linguisticsterm",), ("paradigm",), ("category",))


class MinimalPair(NamedTuple):
    good: str
    bad: str
    phenomenon: str = ""


def read_minimal_pairs(source: str, reading: Reading) -> Iterator[MinimalPair]:
    """`reading` may name the good sentence's `column`, the bad one's `pair_column` and a `label_column`."""
    tables = read_tables(source, reading, needs_columns=True)
    return not_empty((pair for table in tables for pair in _pairs(table)), source)


def read_sentences_or_pairs(source: str, reading: Reading) -> Iterator[str | MinimalPair]:
    """All pairs if the first file has columns for them, and otherwise a sentence for each record."""

    def read() -> Iterator[str | MinimalPair]:
        are_pairs = None
        for table in read_tables(source, reading, needs_columns=bool(reading.pair_column)):
            are_pairs = _has_pairs(table, reading) if are_pairs is None else are_pairs
            yield from _pairs(table) if are_pairs else _sentences(table)

    return not_empty(read(), source)


def _has_pairs(table: Table, reading: Reading) -> bool:
    is_named = reading.pair_column or reading.label_column
    return bool(is_named or (not reading.column and table.called(GOOD_NAMES) and table.called(BAD_NAMES)))


def _sentences(table: Table) -> Iterator[str]:
    columns = table.choose_texts(pair=False)
    table.announce()
    return (table.texts(record, columns)[0] for record in table)


def _pairs(table: Table) -> Iterator[MinimalPair]:
    # Their order is never guessed: a wrong guess would turn every accuracy on its head.
    good = table.require("column", "the good sentence", GOOD_NAMES)
    bad = table.require("pair_column", "the bad sentence", BAD_NAMES)
    group = table.find("label_column", *_PHENOMENON_NAMES)
    table.announce()
    for record in table:
        if empty := [column for column in (good, bad) if not text_in(record, column).strip()]:
            raise UserError(f"{record.place}: {empty[0]!r} is empty; fill it or remove the record.")
        phenomenon = as_text(record.fields.get(group), group, record.place) if group else ""
        yield MinimalPair(text_in(record, good).strip(), text_in(record, bad).strip(), phenomenon.strip())
