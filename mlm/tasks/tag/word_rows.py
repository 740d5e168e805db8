"""Sentences from records that hold one word each, as in CoNLL or in a table with a sentence id."""

from collections.abc import Iterator

from mlm.errors import UserError
from mlm.tasks.tag.conll import CONLLU_COLUMNS, is_id
from mlm.tasks.tag.words import join_words
from mlm.text.readers.cells import text_in
from mlm.text.readers.examples import Tagged
from mlm.text.readers.names import DOCUMENT_ID_NAMES, SENTENCE_ID_NAMES
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table

MAX_SENTENCE_WORDS = 1_000_000
BLANK_WORDS = "blank words left out with their tags"


def read_word_rows(table: Table, words: str, tags: str | None) -> Iterator[Tagged]:
    """Streams the sentences of a table with a word in each row."""
    for rows in filter(None, _grouped(table, words)):
        text, spans = join_words([text_in(row, words).strip() for row in rows])
        found = [text_in(row, tags).strip() for row in rows] if tags else None
        yield Tagged(text, spans, found, rows[0].place, [row.line for row in rows])


def _grouped(table: Table, words: str) -> Iterator[list[Record]]:
    """A sentence ends where an id changes, or without its own, at an empty row. A blank id is as above."""
    sentence_id, is_conllu = table.find_id(SENTENCE_ID_NAMES), tuple(table.columns) == CONLLU_COLUMNS
    id_columns = list(filter(None, [sentence_id, *(table.find_id([name]) for name in DOCUMENT_ID_NAMES)]))
    if table.is_headerless:
        before = table.columns[: table.columns.index(words)]
        id_columns = [
            name for name in before if name not in table.taken["label_column"] and is_id(table, name)
        ]
    rows, ids, line = list[Record](), dict[str, str](), 0
    for record in table:
        now = ids | {name: text for name in id_columns if (text := text_in(record, name).strip())}
        if now != ids or (not sentence_id and record.line > line + 1):
            yield rows
            rows = []
        ids, line = now, record.line
        if len(rows) == MAX_SENTENCE_WORDS:
            raise UserError(f"{record.place}: a sentence may have {MAX_SENTENCE_WORDS:,} words at most.")
        if not text_in(record, words).strip():
            table.note(BLANK_WORDS, record)
        elif not is_conllu or record.fields["id"].isdigit():  # Ranges and empty nodes are no words.
            rows.append(record)
    yield rows
