"""Training pairs for embeddings, made from a corpus of natural language inference."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.text.records import Record
from mlm.text.tasks.cells import listed, split_names
from mlm.text.tasks.examples import Label, Reading, Related
from mlm.text.tasks.labelled import with_labels
from mlm.text.tasks.names import plain_name
from mlm.text.tasks.tables import Table

_LABELS = ("entailment", "contradiction", "neutral", "notentailment")


def is_nli(table: Table, texts: Sequence[str], label: str, reading: Reading) -> bool:
    if (plain_name(texts[0]), plain_name(label)) == ("premise", "label"):
        return True
    return any(
        plain_name(str(name)) in _LABELS for name in (*table.values(label), *_names(table, label, reading))
    )


def entailments(table: Table, texts: Sequence[str], label: str, reading: Reading) -> Iterator[Related]:
    """Each entailment, with the contradictions of its premise as hard negatives, as in supervised SimCSE."""
    labelled = with_labels(table, texts, [label], reading, _names(table, label, reading))
    rows = ((_checked(record, name), *table.texts(record, texts), record.place) for record, name in labelled)
    # A premise's rows may lie anywhere in the file. A nameless database gathers them on disk.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE pairs (label, premise, hypothesis, place)")
        database.executemany("INSERT INTO pairs VALUES (?, ?, ?, ?)", rows)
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


def _names(table: Table, label: str, reading: Reading) -> list[str]:
    return split_names(reading.labels) or table.origin.class_names(label)


def _checked(record: Record, label: Label) -> str:
    name = plain_name(str(label))
    if name not in _LABELS:
        raise UserError(
            f"{record.place}: the label {listed([str(label)])} is not entailment, neutral or contradiction. "
            "Name numbered ones in order, as in --config.data.labels=entailment,neutral,contradiction."
        )
    return name
