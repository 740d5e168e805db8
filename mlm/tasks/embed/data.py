"""Texts that belong together, with others that do not, for training and judging embeddings."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator, Sequence

from mlm.errors import UserError, listed
from mlm.tasks.classify.data import with_labels
from mlm.tasks.embed.retrieval import is_collection, read_collection
from mlm.text.readers.cells import as_list, as_number, as_text, cell, text_in
from mlm.text.readers.columns import (
    PASSAGE_NAMES,
    POSITIVE_NAMES,
    QUERY_NAMES,
    SCORE_NAMES,
    is_phrase,
    plain_name,
)
from mlm.text.readers.examples import Reading, Related
from mlm.text.readers.inputs import not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table, read_tables

_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passages?|texts?)?\d*")

_NLI_LABELS = ("entailment", "contradiction", "neutral", "notentailment")


def read_related(source: str, reading: Reading) -> Iterator[Related]:
    """Streams pairs. Of a BEIR folder, they are the queries and relevant documents of its train split."""
    if is_collection(source):
        return not_empty(_judged_pairs(source, reading), source)
    tables = read_tables(source, reading, needs_columns=True)
    return not_empty((example for table in tables for example in _related(table)), source)


def read_pairs(source: str, reading: Reading) -> Iterator[Related]:
    """Streams one pair for each record, to be compared. Labels and negatives are passed over."""
    for table in read_tables(source, reading, needs_columns=False):
        table.aside = _negatives(table) + table.called(*SCORE_NAMES)
        texts = _choose_texts(table)
        table.announce()
        for record in table:
            first, second = table.texts(record, texts)
            yield Related(first, second, place=record.place)


def _related(table: Table) -> Iterator[Related]:
    if table.is_plain:
        raise table.unclear("pair_column", "there are no pairs")
    table.find_all("negative_column", lambda: _negatives(table))
    table.find("label_column", *SCORE_NAMES)
    texts = _choose_texts(table)
    negatives = table.find_all("negative_column", lambda: _phrases(table))
    score = table.find("label_column", table.free if table.is_headerless else ())
    table.announce()
    if score is not None and _is_nli(table, texts, score):
        yield from _entailments(table, texts, score)
        return
    if score is not None:
        table.origin.say(f"the higher {score!r} is, the more alike a pair is taken to be.")
    for record in table:
        number = None if score is None else _score_in(record, score)
        yield from (pair._replace(score=number) for pair in _pairs_in(record, texts, negatives))
    table.refuse_totals(texts[0], score or texts[1])


def _negatives(table: Table) -> list[str]:
    return [name for name in table.free() if _NEGATIVE.fullmatch(plain_name(name))]


def _phrases(table: Table) -> list[str]:
    """Without a header, the columns of phrases up to the last of prose. A query may come many times."""
    last = max(map(int, table.prose()), default=0) if table.is_headerless else -1
    return [x for x in table.free() if last > 0 and int(x) <= last and any(map(is_phrase, table.peek(x)))]


def _choose_texts(table: Table) -> list[str]:
    if table.called(POSITIVE_NAMES) or (table.called(QUERY_NAMES) and not table.known_pair()):
        table.find("pair_column", POSITIVE_NAMES, ("answer", *PASSAGE_NAMES), ["text"])
        first = table.require("column", "the query", QUERY_NAMES, table.prose)
        return [first, table.require("pair_column", "the positive", table.prose, table.free)]
    # Where names do not tell, the order does: the query, the positive, then any negatives.
    in_order = table.free() if len(table.free()) == 2 else _phrases(table)
    if len(in_order) > 1 and not (table.find("column") or table.find("pair_column") or table.known_pair()):
        table.taken |= {"column": in_order[:1], "pair_column": in_order[1:2]}
    return table.choose_texts(pair=True)


def _score_in(record: Record, column: str) -> float:
    text = text_in(record, column).strip()
    score = as_number({"false": "0", "true": "1"}.get(text.casefold(), text))
    if score is None:
        raise UserError(
            f"{record.place}: {column!r} is {listed([text])}, not a score such as 2.5; mend it, "
            "or choose another column with --config.data.label_column=NAME."
        )
    return score


def _pairs_in(record: Record, texts: Sequence[str], negatives: Sequence[str]) -> Iterator[Related]:
    """One for each positive."""
    query, positives = text_in(record, texts[0]), passages_in(record, texts[1], cell(record, texts[1]))
    if not (query.strip() and positives):
        empty = texts[1] if query.strip() else texts[0]
        raise UserError(f"{record.place}: {empty!r} is empty; fill it or remove the record.")
    hard = tuple(text for name in negatives for text in passages_in(record, name, record.fields.get(name)))
    return (Related(query, positive, hard, None, record.place) for positive in positives)


def passages_in(record: Record, column: str, value: object) -> list[str]:
    """The texts of a cell that holds one or a list, each perhaps as an object with a `text`."""
    items = as_list(value)
    if items is None or not all(isinstance(item, str | dict) for item in items):  # A text may be "[1]".
        items = [value]
    texts = [item.get("text", item) if isinstance(item, dict) else item for item in items]
    return [text for item in texts if (text := as_text(item, column, record.place)).strip()]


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


def _is_nli(table: Table, texts: Sequence[str], label: str) -> bool:
    """Whether the names of the columns or of the classes are those of NLI."""
    if (plain_name(texts[0]), plain_name(label)) == ("premise", "label"):
        return True
    names = (*table.values(label), *table.class_names(label))
    return any(plain_name(str(name)) in _NLI_LABELS for name in names)


def _entailments(table: Table, texts: Sequence[str], label: str) -> Iterator[Related]:
    """Each entailment, with the contradictions of its premise as hard negatives, as in supervised SimCSE."""
    # A premise's rows may lie anywhere in the file. A nameless database gathers them on disk.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE pairs (label, premise, hypothesis, place)")
        database.execute("CREATE INDEX by_premise ON pairs (premise, label)")
        count = used = 0
        for record, given in with_labels(table, texts, [label], table.class_names(label)):
            if (name := plain_name(str(given))) not in _NLI_LABELS:
                raise UserError(
                    f"{record.place}: the label {listed([str(given)])} is not one of NLI's. Name numbered "
                    "ones in order, as in --config.data.labels=entailment,neutral,contradiction."
                )
            row = (name, *table.texts(record, texts), record.place)
            database.execute("INSERT INTO pairs VALUES (?, ?, ?, ?)", row)
            count, used = count + 1, used + (name == "entailment")
        table.origin.say(f"of {count:,} NLI pairs, the {used:,} entailments are used.")
        entailed = "SELECT premise, hypothesis, place FROM pairs WHERE label = 'entailment' ORDER BY rowid"
        contrary = "SELECT hypothesis FROM pairs WHERE premise = ? AND label = 'contradiction' ORDER BY rowid"
        for premise, hypothesis, place in database.execute(entailed):
            negatives = dict.fromkeys(text for (text,) in database.execute(contrary, [premise]))
            yield Related(premise, hypothesis, tuple(negatives), None, place)
