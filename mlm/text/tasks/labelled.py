"""Texts or pairs of texts, each with a label or with the text to write for it."""

from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.text.columns import TEXT_NAMES
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, as_text, as_whole, cell, split_names, text_in
from mlm.text.tasks.examples import Label, Labelled, Reading
from mlm.text.tasks.inputs import not_empty
from mlm.text.tasks.names import INPUT_NAMES, LABEL_NAMES, TARGET_NAMES, plain_name
from mlm.text.tasks.tables import Table, read_tables

_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_NO_AGREED_LABEL = ("-", "-1")  # As SNLI and MNLI mark it, in their own files and on Hugging Face.


def read_labelled(
    source: str, reading: Reading, *, labelled: bool, pair: bool | None = None
) -> Iterator[Labelled]:
    """Streams examples to classify. `pair` says whether the model takes two texts, if that is known."""
    tables = read_tables(source, reading, needs_columns=labelled)
    if not labelled:
        return (example for table in tables for example in _unlabelled(table, reading, pair))
    return not_empty((example for table in tables for example in _labelled(table, reading, pair)), source)


def read_rewrites(
    source: str, reading: Reading, *, labelled: bool, pair: bool | None = None
) -> Iterator[Labelled]:
    """Streams inputs for a model that writes text. The label is the text to write."""
    tables = read_tables(source, reading, needs_columns=labelled)
    examples = (example for table in tables for example in _rewrites(table, reading, labelled, pair))
    return not_empty(examples, source) if labelled else examples


def with_labels(
    table: Table, texts: Sequence[str], labels: Sequence[str], reading: Reading, names: Sequence[str]
) -> Iterator[tuple[Record, Label]]:
    """Each record with its label, by its name in `names` if it is a number.

    Pairs on which the annotators of an NLI corpus disagreed are left out, and counted aloud.
    """
    given = split_names(reading.labels)
    is_nli = {"premise", "goldlabel"} & {plain_name(column) for column in (*texts, *labels)}
    left_out, first = 0, ""
    for record in table:
        label = _label_in(record, labels[0], names) if len(labels) == 1 else _flagged_in(record, labels)
        is_hidden = table.origin.format == "tfds" and not label  # TFDS reads -1 as no label.
        if is_nli and (is_hidden or (label in _NO_AGREED_LABEL and label not in given)):
            left_out, first = left_out + 1, first or record.place
        else:
            yield record, label
    if left_out:
        table.origin.say(
            f"left out {left_out:,} pairs labelled - or -1, which means no agreed label; the first is "
            f"{first}. If that is a class, list it in --config.data.labels.",
            warn=True,
        )


def _unlabelled(table: Table, reading: Reading, pair: bool | None) -> Iterator[Labelled]:
    usual = [name for tier in LABEL_NAMES for name in tier]
    table.set_aside(table.called([*map(plain_name, split_names(reading.label_column)), *usual]))
    texts = table.choose_texts(reading, pair)
    table.announce(reading)
    return (Labelled(table.texts(record, texts), None, record.place) for record in table)


def _labelled(table: Table, reading: Reading, pair: bool | None) -> Iterator[Labelled]:
    if table.is_plain:
        raise table.unclear("label_column", "there are no labels")
    labels = table.take_named("label_column", reading.label_column)
    table.find("column", reading.column)
    table.find("pair_column", reading.pair_column)
    if not labels and (usual := table.find("label_column", "", *map(table.called, LABEL_NAMES))):
        labels = [usual]
    texts = table.choose_texts(reading, pair)
    labels = labels or _unnamed_labels(table)
    table.announce(reading)
    names = [] if reading.labels or reading.label_kind == "number" else table.origin.class_names(labels[0])
    empty, first = 0, ""
    for record, label in with_labels(table, texts, labels, reading, names):
        example = Labelled(table.texts(record, texts), label, record.place)
        if not all(map(str.strip, example.texts)):
            empty, first = empty + 1, first or record.place
        yield example
    if empty:
        table.origin.say(
            f"{empty:,} examples have an empty text, and are kept; the first is {first}.", warn=True
        )


def _unnamed_labels(table: Table) -> list[str]:
    """What is left beside the texts: one column, or several of 0 and 1."""
    rest = table.free
    flags = [name for name in rest if all(str(value).casefold() in _FLAGS for value in table.values(name))]
    if len(rest) > 1 and flags == rest:
        return table.take("label_column", *flags)
    # CoLA has no header: a source, the label, the author's own mark such as *, and the sentence.
    if rest == ["1", "2", "3"] and flags == ["2"] and not any(map(str.isalnum, map(str, table.values("3")))):
        rest = flags
    return [table.require("label_column", "the label", "", rest)]


def _rewrites(table: Table, reading: Reading, labelled: bool, pair: bool | None) -> Iterator[Labelled]:
    names = (*INPUT_NAMES, *TEXT_NAMES)
    is_two_sided = len(table.free) == 2 and not (pair or reading.pair_column or table.usual_pair())
    if not table.is_plain:
        table.find("column", reading.column)
        table.find("pair_column", reading.pair_column)
    guesses = [table.called(tier) for tier in (*TARGET_NAMES, *LABEL_NAMES)]
    if is_two_sided:  # The target is then the second, unless that is named as an input.
        guesses.append([name for name in table.free if plain_name(name) not in names][-1:])
    target = None
    if labelled:
        target = table.require("label_column", "the target", reading.label_column, *guesses)
    else:
        table.set_aside(next(filter(None, [table.called([plain_name(reading.label_column)]), *guesses]), []))
    texts = table.choose_texts(reading, pair, names)
    table.announce(reading)
    for record in table:
        written = None if target is None else text_in(record, target).strip()
        if written == "":
            raise UserError(f"{record.place}: the target, {target!r}, is empty; fill it or remove the row.")
        yield Labelled(table.texts(record, texts), written, record.place)


def _label_in(record: Record, column: str, names: Sequence[str]) -> Label:
    def named(value: object) -> str:
        text = as_text(value, column, record.place).strip()
        index = as_whole(text) if names else None
        return names[index] if index is not None and 0 <= index < len(names) else text

    value = cell(record, column)
    items = as_list(value)
    return named(value) if items is None else tuple(map(named, items))


def _flagged_in(record: Record, columns: Sequence[str]) -> Label:
    flags = {column: text_in(record, column).strip().casefold() for column in columns}
    for column, flag in flags.items():
        if flag not in _FLAGS:
            raise UserError(
                f"{record.place}: {column!r} is {flag[:40]!r}, where 0 or 1 is expected; mend it."
            )
    return tuple(column for column, flag in flags.items() if _FLAGS[flag])
