"""Questions about passages, with the answers that the passages hold."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from mlm.errors import UserError
from mlm.text.columns import TEXT_NAMES
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, as_text, as_whole, cell, listed
from mlm.text.tasks.examples import Answer, Question, Reading
from mlm.text.tasks.inputs import LINE, not_empty
from mlm.text.tasks.names import ANSWER_NAMES, PASSAGE_NAMES, QUERY_NAMES
from mlm.text.tasks.tables import Table, id_in, read_tables


def read_questions(source: str, reading: Reading, *, labelled: bool) -> Iterator[Question]:
    """Streams questions. One without an id gets its number, counted from 1."""
    tables = read_tables(source, reading, needs_columns=labelled)
    numbers = itertools.count(1)
    questions = (question for table in tables for question in _questions(table, reading, labelled, numbers))
    return not_empty(questions, source) if labelled else questions


def _questions(table: Table, reading: Reading, labelled: bool, numbers: Iterator[int]) -> Iterator[Question]:
    if {"data", "paragraphs", "qas"} & {
        name for name in table.columns if isinstance(table.values(name)[0], list)
    }:
        table = Table(table.origin, (flat for record in table for flat in _flatten(record)))
        if not table.sample:
            return
    answers = None
    if labelled:
        answers = table.require(
            "label_column", "the answers", reading.label_column, *map(table.called, ANSWER_NAMES)
        )
    texts = [LINE, LINE]
    if not table.is_plain:
        question = table.require(
            "column", "the question", reading.column, table.called(["question"]), table.called(QUERY_NAMES)
        )
        guesses = (table.called(["context"]), table.called((*PASSAGE_NAMES, *TEXT_NAMES)), table.prose())
        texts = [question, table.require("pair_column", "the passage", reading.pair_column, *guesses)]
    table.announce(reading)
    id_column = table.find_id()
    for record in table:
        name = id_in(record, id_column, next(numbers))
        place = f"{record.place}, question {listed([name])}"
        question, passage = table.texts(record, texts)
        found = None if answers is None else _answers(record, answers, passage, place)
        yield Question(question, passage, found, name, place)


def _flatten(record: Record) -> Iterator[Record]:
    """A record for each question in SQuAD's nesting, entered at any level: data, paragraphs, qas."""
    found = [record]
    for level in ("data", "paragraphs", "qas"):
        found = [
            child
            for parent in found
            for child in (_children(parent, level) if level in parent.fields else [parent])
        ]
    return iter(found)


def _children(parent: Record, level: str) -> Iterator[Record]:
    children = parent.fields[level]
    if not (isinstance(children, list) and all(isinstance(child, dict) for child in children)):
        raise UserError(f"{parent.place}: {level!r} is not a list of objects, as it is in SQuAD; mend it.")
    context = {"context": parent.fields["context"]} if "context" in parent.fields else {}
    for child in children:
        yield parent._replace(fields=context | child, line=getattr(child, "line", parent.line))


def _answers(record: Record, column: str, passage: str, place: str) -> tuple[Answer, ...]:
    impossible = str(record.fields.get("is_impossible")).casefold()
    value = record.fields.get(column) if impossible == "true" else cell(record, column)
    pairs = _texts_and_starts(value, record.fields.get("answer_start"), passage, place)
    texts = [(as_text(text, column, place), start) for text, start in pairs]
    answers = tuple(_locate(text, start, passage, place) for text, start in texts if text.strip())
    if impossible == ("true" if answers else "false"):
        raise UserError(
            f"{place}: is_impossible is {impossible}, but there are {len(answers)} answers; mend one."
        )
    return answers


def _texts_and_starts(value: Any, start: Any, passage: str, place: str) -> list[tuple[Any, Any]]:
    """Takes a text, an object with `text` and `answer_start`, a list of either, or an object of two lists."""
    if isinstance(value, str) and value not in passage:
        value = value if (items := as_list(value)) is None else items
    if isinstance(value, list) and start is None:
        return [pair for item in value for pair in _columns_of(item, None, place)]
    return _columns_of(value, start, place)


def _columns_of(value: Any, start: Any, place: str) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        if "text" not in value:
            raise UserError(f"{place}: an answer has {listed(value)} but no 'text'; add it.")
        value, start = value["text"], value.get("answer_start")
    if not isinstance(value, list):
        return [(value, start)]
    starts = [None] * len(value) if start is None else as_list(start)
    if starts is None or len(starts) != len(value):
        raise UserError(f"{place}: the answers' texts and starts differ in number; give a start to each.")
    return list(zip(value, starts, strict=True))


def _locate(text: str, start: Any, passage: str, place: str) -> Answer:
    offset = as_whole(str(start))
    if offset is not None and offset >= 0 and passage.startswith(text, offset):
        return Answer(text, offset)
    # As whole words if it can be: "one" is not meant in "stone".
    whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", passage)
    found = whole.start() if whole else passage.find(text)
    if found < 0:
        raise UserError(f"{place}: the answer {listed([text])} is not in the passage; copy it exactly.")
    if start not in (None, ""):
        raise UserError(
            f"{place}: the answer {listed([text])} does not start at {listed([str(start)])}; it is found at "
            f"{found}. Mend answer_start, which counts characters from 0."
        )
    return Answer(text, found)
