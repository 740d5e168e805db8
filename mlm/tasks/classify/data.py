"""Texts or pairs of texts, each with a label or with the text to write for it."""

import re
from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.text.readers.cells import (
    as_number,
    as_share,
    as_text,
    as_value,
    as_whole,
    cell,
    split_names,
    text_in,
)
from mlm.text.readers.examples import Label, Labelled, Reading
from mlm.text.readers.inputs import FASTTEXT_LABEL, not_empty
from mlm.text.readers.names import INPUT_NAMES, LABEL_NAMES, TARGET_NAMES, TEXT_NAMES, plain_name
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table, read_tables

_NO_AGREED_LABEL = ("-", "-1")  # As SNLI and MNLI mark it, in their own files and on Hugging Face.
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean|count):?\s*", re.IGNORECASE)


def read_labelled(
    source: str, reading: Reading, *, labelled: bool, pair: bool | None = None
) -> Iterator[Labelled]:
    """Streams examples to classify. `pair` says whether the model takes two texts, if that is known."""
    tables = read_tables(source, reading, needs_columns=labelled)
    examples = (x for table in tables for x in (_labelled if labelled else _bare)(table, pair))
    return not_empty(examples, source) if labelled else examples


def read_rewrites(
    source: str, reading: Reading, *, labelled: bool, pair: bool | None = None
) -> Iterator[Labelled]:
    """Streams inputs for a model that writes text. The label is the text to write."""
    tables = read_tables(source, reading, needs_columns=labelled)
    examples = (example for table in tables for example in _rewrites(table, labelled, pair))
    return not_empty(examples, source) if labelled else examples


def with_labels(
    table: Table, texts: Sequence[str], labels: Sequence[str], names: Sequence[str]
) -> Iterator[tuple[Record, Label]]:
    """Each record with its label, by its name in `names` if it is a number."""
    given, kind = split_names(table.reading.get("labels")), table.reading.get("label_kind")
    is_nli = {"premise", "goldlabel"} & {plain_name(column) for column in (*texts, *labels)}
    for record in table:
        cells = {name: cell(record, name) for name in labels}
        label = _as_label(cells if len(labels) > 1 else as_value(cells[labels[0]]), record, labels[0], names)
        if record.separator == ";" and isinstance(label, str) and kind in ("auto", "number"):
            label = re.sub(r"^([-+]?\d+),(\d+ ?%?)$", r"\1.\2", label)
        is_hidden = table.origin.format == "tfds" and not label  # TFDS reads -1 as no label.
        if is_nli and (is_hidden or (label in _NO_AGREED_LABEL and label not in given)):
            table.note("pairs left out, as - or -1 means no agreed label unless data.labels lists it", record)
        else:
            yield record, label


def _bare(table: Table, pair: bool | None) -> Iterator[Labelled]:
    if (labels := table.called(*LABEL_NAMES)) != table.free():
        table.aside = labels
    texts = table.choose_texts(pair)
    table.announce()
    return (Labelled(table.texts(record, texts), None, record.place) for record in table)


def _labelled(table: Table, pair: bool | None) -> Iterator[Labelled]:
    if table.is_plain:
        raise table.unclear("label_column", "there are no labels")
    if not table.find_all("label_column"):
        table.find("label_column", *LABEL_NAMES)
    texts = table.choose_texts(pair)
    if not (labels := table.find_all("label_column", lambda: _labels_left(table))):
        raise table.unclear("label_column", "no column is clearly the label")
    table.announce()
    is_named = table.reading.labels or table.reading.get("label_kind") == "number"
    names, example = [] if is_named else table.origin.class_names(labels[0]), None
    for record, label in with_labels(table, texts, labels, names):
        example = Labelled(table.texts(record, texts), label, record.place)
        if not all(map(str.strip, example.texts)):
            table.note("examples that are kept with an empty text", record)
        yield example
    is_sheet = example and table.origin.format in ("csv", "tsv", "xlsx")
    could_sum = is_sheet and as_number(str(label)) not in (None, 0, 1)
    if could_sum and any(_TOTAL.fullmatch(record.fields[name]) for name in (table.columns[0], *texts)):
        raise UserError(f"{record.place}: the last row looks like a total; remove it, or move it up.")


def _labels_left(table: Table) -> list[str]:
    """What is left beside the texts: one column of classes or numbers, or several from 0 to 1."""
    rest = table.free()
    cells = {name: list(map(str, table.values(name))) for name in rest}
    shares = [name for name in rest if None not in map(as_share, cells[name])]
    # CoLA has no header: a source, the label, the author's own mark such as *, and the sentence.
    is_cola = rest == ["1", "2", "3"] and shares == ["2"] and not any(map(str.isalnum, cells["3"]))
    if shares == rest or is_cola:
        return shares
    words = {each for each in cells[rest[0]] if as_number(each) is None and each[:1] not in "[{"}
    return [] if len(rest) > 1 or len(words) == len(table.sample) > 20 else rest


def _rewrites(table: Table, labelled: bool, pair: bool | None) -> Iterator[Labelled]:
    names, target = (*INPUT_NAMES, *TEXT_NAMES), None
    has_two = len(table.free() + table.taken["column"]) == 2 and not (pair or table.taken["pair_column"])
    # Of two columns the target is the second, unless that is named as an input.
    second = [name for name in table.free() if has_two and plain_name(name) not in names][-1:]
    if labelled:
        target = table.require("label_column", "the target", *TARGET_NAMES, *LABEL_NAMES, lambda: second)
    elif (known := table.called(*TARGET_NAMES, *LABEL_NAMES)) != table.free():
        table.aside = known or ([] if table.known_pair() or table.taken["label_column"] else second)
    texts = table.choose_texts(pair, names)
    table.announce()
    for record in table:
        written = None if target is None else text_in(record, target).strip()
        if written == "":
            raise UserError(f"{record.place}: the target, {target!r}, is empty; fill it or remove the row.")
        yield Labelled(table.texts(record, texts), written, record.place)


def _as_label(value: object, record: Record, column: str, names: Sequence[str]) -> Label:
    def named(item: object) -> str:
        text = as_text(item, column, record.place).strip()
        index = as_whole(text) if names else None
        return names[index] if index is not None and 0 <= index < len(names) else text

    def share(name: str, item: object) -> float:
        if (found := as_share(text := as_text(item, name, record.place).strip())) is None:
            raise UserError(f"{record.place}: {name!r} is {text[:40]!r}, where 0 to 1 is expected; mend it.")
        return found

    if isinstance(value, dict):
        return {str(name): share(name, item) for name, item in value.items()}
    if isinstance(value, str) and (marked := FASTTEXT_LABEL.findall(value)):
        marked = [name.removeprefix("__label__") for name in marked]
        value = marked if len(marked) > 1 else marked[0]
    return tuple(map(named, value)) if isinstance(value, list) else named(value)
