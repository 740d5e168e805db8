"""Files with a word in each row: CoNLL columns, CoNLL-U, and tables with a sentence id."""

import re
import statistics
from collections.abc import Iterator
from itertools import dropwhile, groupby, pairwise

from mlm.errors import UserError
from mlm.tasks.tag.schemes import entity_types, is_bare
from mlm.tasks.tag.words import join_words
from mlm.text.readers.cells import text_in
from mlm.text.readers.columns import DOCUMENT_ID_NAMES, SENTENCE_ID_NAMES, TAG_NAMES, WORD_NAMES, plain_name
from mlm.text.readers.examples import Tagged
from mlm.text.readers.inputs import Input, is_json
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_SENTENCE_WORDS = 1_000_000
BLANK_WORDS = "blank words left out with their tags"

_EXTENSIONS = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes"}
_SAMPLE_LINES = 1000
_DOCUMENT_START = "-DOCSTART-"
_OPENING = re.compile(rf"{_DOCUMENT_START}|# (newdoc|sent_id|text =)")
_COMMENT = re.compile(r"# (id |newdoc|newpar|[^\t]*=)")
_NUMBER = re.compile(r"\d+([-.]\d+)?")


def is_conll(origin: Input, *, labelled: bool) -> bool:
    """Whether the name or the first lines show words in a column, and not records or raw text."""
    if origin.format not in ("text", "tsv") or not origin.start or is_json(origin.start[0]):
        return False
    rows, suffixes = _sample(origin), {suffix.lower() for suffix in origin.path.suffixes}
    if _EXTENSIONS & suffixes or _OPENING.match(origin.start[0]) or (rows and _is_conllu(rows[0])):
        return True
    if not rows or any(" " in row[-1] or re.match(r"\[.", row[-1]) for row in rows):
        return False
    are_tags = all(len(row) > 1 and " " not in row[0] for row in rows) and len({*map(len, rows)}) <= 2
    has_breaks = not all(map(str.strip, origin.start))
    return labelled or (has_breaks and are_tags and 2 * len({row[-1] for row in rows}) <= len(rows))


def conll_records(origin: Input) -> Iterator[Record]:
    """A record for each word. A gap in their lines ends a sentence."""
    sample, names, is_opening = _sample(origin), list[str](), True
    width = statistics.mode(map(len, sample or [[]]))
    is_tabbed = "\t" in "".join(origin.start[:_SAMPLE_LINES])
    is_numbered = width > 2 and all(_NUMBER.fullmatch(row[0]) for row in sample)
    for number, line in origin.whole_lines():
        cells = _cells(line)
        # A word, too, may be # or a hashtag.
        is_word = len(cells) == width and ("\t" in line) == is_tabbed and not is_numbered
        is_comment = is_opening and line.startswith("#") and (not is_word or bool(_COMMENT.match(line)))
        if is_opening := is_comment or not line.strip() or line.startswith(_DOCUMENT_START):
            continue
        if not names:
            known = set(map(plain_name, cells))
            if is_opening := bool(known & {*WORD_NAMES, "form"} and known & set().union(*TAG_NAMES)):
                names = cells
                continue
            numbers = [str(at + 1) for at in range(width or len(cells))]
            names = list(CONLLU_COLUMNS) if _is_conllu(cells) else numbers
        if len(cells) == len(names) - 1 and line[0] == " ":
            cells.insert(0, "")  # The word is a space.
        if len(cells) != len(names):
            raise UserError(f"{origin.path}, line {number}: expected {len(names)} columns, not {len(cells)}.")
        yield Record(dict(zip(names, cells, strict=True)), origin.path, number)


def word_column(table: Table) -> list[str]:
    """Without a header: the first that holds no numbers or ids, or the second after entity tags."""
    columns = [name for name in table.columns if name not in table.taken["label_column"]]
    if len(table.columns) <= 2:
        return ["2"] if columns[1:] and _types(table, "1") and not _types(table, "2") else columns[:1]
    worded = [x for x in columns if not (_is_id(table, x) or all(map(_NUMBER.fullmatch, table.values(x))))]
    return (worded or columns)[:1]


def tag_column(table: Table) -> list[str]:
    """Without a header: the last, and any column of entities that it does not clearly outrank."""
    if not (left := [name for name in table.columns if name not in table.taken["column"]]):
        raise UserError(f"{table.sample[0].place}: there is no tag; put one after each word.")
    (words,), last = table.taken["column"], _types(table, left[-1])
    if not table.reading.column and len({*table.values(left[-1])}) > max(20, len({*table.values(words)})):
        raise table.unclear("column", "the last column has more different values than the words")
    # Chunks before entities share no type with them, as entities nested in others do.
    rivals = [name for name in left[:-1] if (own := _types(table, name)) and (own & last or not last)]
    return [*rivals, left[-1]]


def _is_id(table: Table, column: str) -> bool:
    """Whether a column mostly stays the same from one word to the next, as a sentence's number does."""
    pairs = [(a.fields[column], b.fields[column]) for a, b in pairwise(table.sample) if b.line == a.line + 1]
    return 2 * sum(a == b for a, b in pairs) >= len(pairs) > 1


def _types(table: Table, column: str) -> set[str]:
    tags = set(table.values(column)) - {"_", "-"}
    return set() if any(map(is_bare, tags)) and "O" not in tags else set(entity_types(tags))


def _sample(origin: Input) -> list[list[str]]:
    """The cells of the first lines, but for those that could be comments."""
    runs = (run for is_blank, run in groupby(origin.start[:_SAMPLE_LINES], str.isspace) if not is_blank)
    lines = (x for run in runs for x in dropwhile(lambda x: x.startswith(("#", _DOCUMENT_START)), run))
    return list(filter(None, map(_cells, lines)))


def _cells(line: str) -> list[str]:
    # Only ASCII spaces part columns: a no-break space may be a word, or be in one.
    line = line.rstrip(" \t\n")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _is_conllu(cells: list[str]) -> bool:
    return len(cells) == len(CONLLU_COLUMNS) and bool(re.fullmatch(r"1|1-\d+|0\.1", cells[0]))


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
            name for name in before if name not in table.taken["label_column"] and _is_id(table, name)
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
