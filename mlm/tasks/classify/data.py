"""Texts or pairs of texts, each with a label or with the text to write for it."""

import itertools
import re
from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.text.readers.cells import as_number, as_share, as_text, as_value, as_whole, cell, text_in
from mlm.text.readers.columns import INPUT_NAMES, LABEL_NAMES, TARGET_NAMES, TEXT_NAMES, plain_name
from mlm.text.readers.examples import Label, Labelled, Reading
from mlm.text.readers.inputs import FASTTEXT_LABEL, not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table, read_tables

_NO_AGREED_LABEL = ("-", "-1")  # As SNLI and MNLI mark it, in their own files and on Hugging Face.
_SMALL_NUMBERS = frozenset(map(str, range(21)))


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
    given, kind = table.reading.classes, table.reading.get("label_kind")
    is_nli = {"premise", "goldlabel"} & {plain_name(column) for column in (*texts, *labels)}
    is_decimal = kind == "number" or (kind == "auto" and not _could_be_lists(table.peek(labels[0])))
    for record in table:
        cells = {name: cell(record, name) for name in labels}
        label = _as_label(cells if len(labels) > 1 else as_value(cells[labels[0]]), record, labels[0], names)
        if record.separator == ";" and isinstance(label, str) and is_decimal:
            label = re.sub(r"^([-+]?\d+),(\d+ ?%?)$", r"\1.\2", label)
        is_hidden = table.origin.format == "tfds" and cells[labels[0]] is None  # TFDS reads -1 as no label.
        if is_nli and (is_hidden or (label in _NO_AGREED_LABEL and label not in given)):
            table.note("pairs left out, as - or -1 means no agreed label unless data.labels lists it", record)
        else:
            yield record, label
    table.refuse_totals(texts[0], labels[0])


def _could_be_lists(cells: Sequence[object]) -> bool:
    """Whether `1,2` beside `3` could be two classes as well as a number with a decimal comma."""
    rows = [str(each).split(",") for each in cells]
    return {*map(len, rows)} != {2} and all(len(_SMALL_NUMBERS.intersection(x)) == len(x) for x in rows)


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
        # A pair with nothing beside it, such as a question and yes or no, is a text and its label.
        second = table.known_pair()[1:] if len(table.free()) == 2 and not pair else []
        table.find("label_column", *LABEL_NAMES, lambda: [x for x in second if x not in table.prose()])
    texts = table.choose_texts(pair)
    if not (labels := table.find_all("label_column", lambda: _labels_left(table))):
        raise table.unclear("label_column", "no column is clearly the label")
    table.announce()
    is_named = table.reading.labels or table.reading.get("label_kind") == "number"
    names = [] if is_named else table.origin.class_names(labels[0])
    for record, label in with_labels(table, texts, labels, names):
        example = Labelled(table.texts(record, texts), label, record.place)
        if not all(map(str.strip, example.texts)):
            table.note("examples that are kept with an empty text", record)
        yield example


def _labels_left(table: Table) -> list[str]:
    """What is left beside the texts: one column of classes or numbers, or several of flags or of shares."""
    rest = table.free()
    # CoLA has no header: a source, the label, the author's own mark such as *, and the sentence.
    if rest == ["1", "2", "3"] and not any(map(str.isalnum, table.values("3"))):
        rest = ["2"] if set(table.values("2")) <= {"0", "1"} else rest
    if len(rest) != 1:
        columns = ({as_share(str(value)) for value in table.values(name)} for name in rest)
        shares = list(itertools.takewhile(lambda column: None not in column, columns))
        is_mixed = {0, 1} in shares and any(column - {0, 1} for column in shares)
        return rest if len(shares) == len(rest) and not is_mixed else []
    words = {x for x in map(str, table.values(rest[0])) if as_number(x) is None and x[:1] not in "[{"}
    return [] if len(words) == len(table.sample) > 20 else rest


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
        text = "null" if item is None else as_text(item, column, record.place).strip()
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
