"""Questions about passages, with the answers that the passages hold."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from mlm.errors import UserError, listed
from mlm.text.readers.cells import as_list, as_text, as_value, as_whole, cell
from mlm.text.readers.columns import PASSAGE_NAMES, QUERY_NAMES, TEXT_NAMES
from mlm.text.readers.examples import Answer, Question, Reading
from mlm.text.readers.inputs import LINE, not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table, id_in, read_tables

_LEVELS = ("data", "paragraphs", "qas")


def read_questions(source: str, reading: Reading, *, labelled: bool) -> Iterator[Question]:
    """Streams questions. One without an id gets its number, counted from 1."""
    tables = read_tables(source, reading, needs_columns=labelled)
    numbers = itertools.count(1)
    questions = (question for table in tables for question in _questions(table, labelled, numbers))
    return not_empty(questions, source) if labelled else questions


def _questions(table: Table, labelled: bool, numbers: Iterator[int]) -> Iterator[Question]:
    if any(isinstance(table.values(level)[0], list) for level in _LEVELS):
        table = Table(table.origin, (flat for record in table for flat in _flatten(record)))
        if not table.sample:
            return
    names, texts = (["answers"], ["answer", "answertext"]), [LINE, LINE]
    answers = table.require("label_column", "the answers", *names) if labelled else None
    if not table.is_plain:
        passages = (["context"], PASSAGE_NAMES + TEXT_NAMES, table.prose)
        texts[0] = table.require("column", "the question", ["question"], QUERY_NAMES)
        texts[1] = table.require("pair_column", "the passage", *passages)
    table.announce()
    id_column = table.find_id()
    for record in table:
        name = id_in(record, id_column, next(numbers))
        place = f"{record.place}, question {listed([name])}"
        question, passage = table.texts(record, texts)
        found = None if answers is None else _answers(record, answers, passage, place)
        yield Question(question, passage, found, name, place)


def _flatten(record: Record) -> Iterator[Record]:
    """A record for each question in SQuAD's nesting, entered at any level."""
    if (level := next((name for name in _LEVELS if name in record.fields), None)) is None:
        yield record
        return
    children = record.fields[level]
    if not (isinstance(children, list) and all(isinstance(child, dict) for child in children)):
        raise UserError(f"{record.place}: {level!r} is not a list of objects, as it is in SQuAD; mend it.")
    context = {"context": record.fields["context"]} if "context" in record.fields else {}
    for child in children:
        yield from _flatten(record._replace(fields=context | child))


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
        value = as_value(value)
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
