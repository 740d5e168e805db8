"""Files with a word on each line and an empty line after each sentence: CoNLL columns and CoNLL-U."""

import re
import statistics
from collections.abc import Iterator
from itertools import dropwhile, groupby

from mlm.errors import UserError
from mlm.tasks.tag.schemes import entity_types
from mlm.text.readers.inputs import Input, is_json
from mlm.text.readers.names import TAG_NAMES, WORD_NAMES, plain_name
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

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
    width, is_tabbed = (
        statistics.mode(map(len, sample or [[]])),
        "\t" in "".join(origin.start[:_SAMPLE_LINES]),
    )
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
            if is_opening := bool(known & set(WORD_NAMES) and known & set().union(*TAG_NAMES)):
                names = cells
                continue
            names = list(
                CONLLU_COLUMNS if _is_conllu(cells) else map(str, range(1, 1 + (width or len(cells))))
            )
        if len(cells) == len(names) - 1 and line[0] == " ":
            cells.insert(0, "")  # The word is a space.
        if len(cells) != len(names):
            raise UserError(f"{origin.path}, line {number}: expected {len(names)} columns, not {len(cells)}.")
        yield Record(dict(zip(names, cells, strict=True)), origin.path, number)


def word_column(table: Table) -> list[str]:
    """Without a header: the first that neither numbers the words nor names their document."""
    for name in table.columns[:-1]:
        cells = set(table.values(name))
        if not all(map(_NUMBER.fullmatch, cells)) and (len(cells) > 1 or len(table.sample) <= 20):
            return [name]
    return table.columns[:1]


def tag_column(table: Table) -> list[str]:
    """Without a header: the last, unless the one before has entities too, and the last may nest in them."""
    if not (left := table.free()[-2:]) or left[-1] != table.columns[-1]:
        raise UserError(f"{table.sample[0].place}: there is no tag; put one after each word.")
    before, last = (set(table.values(name)) for name in (left[0], left[-1]))
    outer = set(entity_types(before))
    return left if outer and (last <= {"O", "_", "-"} or outer & set(entity_types(last))) else left[-1:]


def _sample(origin: Input) -> list[list[str]]:
    """The cells of the first lines, but for those that could be comments."""
    runs = (
        lines
        for is_text, lines in groupby(origin.start[:_SAMPLE_LINES], lambda x: bool(x.strip()))
        if is_text
    )
    return [
        _cells(x) for lines in runs for x in dropwhile(lambda x: x.startswith(("#", _DOCUMENT_START)), lines)
    ]


def _cells(line: str) -> list[str]:
    # Only ASCII spaces part columns: a no-break space may be a word, or be in one.
    line = line.rstrip(" \t\n")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _is_conllu(cells: list[str]) -> bool:
    return len(cells) == len(CONLLU_COLUMNS) and bool(re.fullmatch(r"1|1-\d+|0\.1", cells[0]))
