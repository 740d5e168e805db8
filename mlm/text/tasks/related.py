"""Texts that belong together, with others that do not, for training and judging embeddings."""

import contextlib
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from mlm.errors import UserError
from mlm.text.columns import PASSAGE_NAMES, POSITIVE_NAMES, QUERY_NAMES, SCORE_NAMES, plain_name
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, as_number, as_text, as_whole, cell, listed, split_names, text_in
from mlm.text.tasks.examples import Label, Reading, Related
from mlm.text.tasks.inputs import not_empty
from mlm.text.tasks.labelled import with_labels
from mlm.text.tasks.retrieval import is_collection, read_collection
from mlm.text.tasks.tables import Table, read_tables

_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passages?|texts?)?\d*")
_NLI_LABELS = ("entailment", "contradiction", "neutral", "notentailment")


def read_related(source: str, reading: Reading) -> Iterator[Related]:
    """Streams pairs. Of a BEIR folder, they are the queries and relevant documents of its train split."""
    if is_collection(source):
        return not_empty(_judged_pairs(source, reading), source)
    tables = read_tables(source, reading, needs_columns=True)
    return not_empty((example for table in tables for example in _related(table, reading)), source)


def _related(table: Table, reading: Reading) -> Iterator[Related]:
    if table.is_plain:
        raise table.unclear("pair_column", "")
    negatives = table.take_named("negative_column", reading.negative_column) or table.take(
        "negative_column", *(name for name in table.free if _NEGATIVE.fullmatch(plain_name(name)))
    )
    score = table.find("label_column", reading.label_column, *map(table.called, SCORE_NAMES))
    texts = _choose_texts(table, reading)
    if all(name.isdigit() for name in table.columns):  # Without a header, what is left has to be used.
        negatives = negatives or table.take("negative_column", *table.prose())
        score = score or table.find("label_column", "", table.free)
    table.announce(reading)
    if score is None:
        for record in table:
            yield from _pairs_in(record, texts, negatives)
        return
    rows = with_labels(table, texts, [score], reading)
    names = [*table.values(score), *split_names(reading.labels), *table.origin.class_names(score)]
    if plain_name(texts[0]) == "premise" or any(plain_name(str(name)) in _NLI_LABELS for name in names):
        yield from _entailments(table, rows, texts, split_names(reading.labels))
        return
    for record, label in rows:
        number = as_number({"False": "0", "True": "1"}.get(str(label), str(label)))
        if number is None:
            raise UserError(
                f"{record.place}: {score!r} is {listed([str(label)])}, not a score such as 2.5; mend it, "
                "or choose another column with --config.data.label_column=NAME."
            )
        yield from (pair._replace(score=number) for pair in _pairs_in(record, texts, negatives))


def _choose_texts(table: Table, reading: Reading) -> list[str]:
    positives = table.called(POSITIVE_NAMES)
    if positives or (table.called(QUERY_NAMES) and not table.usual_pair()):
        guesses = (positives, table.called(("answer", *PASSAGE_NAMES)), table.called(["text"]))
        second = table.find("pair_column", reading.pair_column, *guesses)
        first = table.require("column", "the query", reading.column, table.called(QUERY_NAMES), table.prose())
        return [first, second or table.require("pair_column", "the positive", "", table.prose())]
    if table.columns == table.free and all(map(str.isdigit, table.columns)) and not reading.column:
        # Without a header, the order tells: the query, the positive, then any negatives.
        texts = table.prose() if len(table.columns) > 2 and len(table.prose()) > 1 else table.columns
        if len(texts) > 1 and not reading.pair_column:
            return table.take("column", texts[0]) + table.take("pair_column", texts[1])
    return table.choose_texts(reading, pair=True)


def _pairs_in(record: Record, texts: Sequence[str], negatives: Sequence[str]) -> Iterator[Related]:
    """One for each positive."""
    query, positives = text_in(record, texts[0]), _passages(record, texts[1], cell(record, texts[1]))
    if not (query.strip() and positives):
        empty = texts[1] if query.strip() else texts[0]
        raise UserError(f"{record.place}: {empty!r} is empty; fill it or remove the record.")
    hard = tuple(text for name in negatives for text in _passages(record, name, record.fields.get(name)))
    return (Related(query, positive, hard, None, record.place) for positive in positives)


def _passages(record: Record, column: str, value: object) -> list[str]:
    """The texts of a cell that holds one or a list, each perhaps as an object with a `text`."""
    items = [value] if (items := as_list(value)) is None else items
    texts = [item.get("text", item) if isinstance(item, dict) else item for item in items]
    return [text for item in texts if (text := as_text(item, column, record.place)).strip()]


def _entailments(
    table: Table, rows: Iterable[tuple[Record, Label]], texts: Sequence[str], given: Sequence[str]
) -> Iterator[Related]:
    """Supervised SimCSE's triples (Gao et al. 2021, section 4)."""
    # A premise's rows may lie anywhere in the file. A nameless database gathers them on disk.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE pairs (label, premise, hypothesis, place)")
        database.executemany(
            "INSERT INTO pairs VALUES (?, ?, ?, ?)",
            (
                (_nli_label(record, label, given), *table.texts(record, texts), record.place)
                for record, label in rows
            ),
        )
        database.execute("CREATE INDEX by_premise ON pairs (premise, label)")
        counts = dict(database.execute("SELECT label, COUNT(*) FROM pairs GROUP BY label"))
        table.origin.say(
            f"of {sum(counts.values()):,} NLI pairs, the {counts.get('entailment', 0):,} entailments are "
            "used, with the contradictions of the same premise as their hard negatives."
        )
        entailed = "SELECT premise, hypothesis, place FROM pairs WHERE label = 'entailment' ORDER BY rowid"
        contrary = "SELECT hypothesis FROM pairs WHERE premise = ? AND label = 'contradiction' ORDER BY rowid"
        for premise, hypothesis, place in database.execute(entailed):
            negatives = dict.fromkeys(text for (text,) in database.execute(contrary, [premise]))
            yield Related(premise, hypothesis, tuple(negatives), None, place)


def _nli_label(record: Record, label: Label, given: Sequence[str]) -> str:
    index = as_whole(str(label))
    name = plain_name(given[index] if index is not None and 0 <= index < len(given) else str(label))
    if name not in _NLI_LABELS:
        raise UserError(
            f"{record.place}: the label {listed([str(label)])} is not entailment, neutral or contradiction. "
            "Name numbered ones in order, as in --config.data.labels=entailment,neutral,contradiction."
        )
    return name


def _judged_pairs(source: str, reading: Reading) -> Iterator[Related]:
    collection = read_collection(source, "train", reading.encoding)
    documents = dict(collection.documents)
    for query in collection.queries:
        judged = [
            (documents[name], grade)
            for name, grade in collection.relevance[query.id].items()
            if name in documents
        ]
        negatives = tuple(text for text, grade in judged if grade <= 0)
        place = f"{source}, query {listed([query.id])}"
        yield from (Related(query.text, text, negatives, None, place) for text, grade in judged if grade > 0)
