"""Files with a word on each line and an empty line after each sentence: CoNLL columns and CoNLL-U."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlm.errors import UserError
from mlm.text.tasks.cells import as_whole, listed
from mlm.text.tasks.examples import Reading
from mlm.text.tasks.inputs import Input, is_json
from mlm.text.tasks.names import TAG_NAMES, WORD_NAMES, plain_name

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_SENTENCE_WORDS = 1_000_000

_EXTENSIONS = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes"}
_SAMPLE_LINES = 1000
_DOCUMENT_START = "-DOCSTART-"
_CONLLU_OPENING = re.compile(r"# (newdoc|sent_id|text =)")
_COMMENT = re.compile(r"# (id |newdoc|newpar|[^\t]*=)")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    """As the file spells them; none if they were not asked for."""
    place: str
    word_places: Sequence[str] = ()
    """Where each word has a line of its own."""

    def place_of(self, index: int) -> str:
        return self.word_places[index] if self.word_places else f"{self.place}, word {index + 1}"


def is_conll(origin: Input, *, labelled: bool) -> bool:
    """Whether the name or the first lines show words in a column, and not records or raw text."""
    if origin.format not in ("text", "tsv"):
        return False
    if _EXTENSIONS & {suffix.lower() for suffix in origin.path.suffixes}:
        return True
    lines = [line.rstrip("\n") for line in origin.start[:_SAMPLE_LINES]]
    is_tabbed = _is_tabbed(origin)
    rows = [_cells(line) for line in lines if line.strip() and not _is_comment(line, is_tabbed)]
    if lines and (lines[0].startswith(_DOCUMENT_START) or _CONLLU_OPENING.match(lines[0])):
        return True
    if rows and _is_conllu(rows[0]):
        return True
    if not rows or is_json(lines[0]) or any(" " in row[-1] for row in rows):
        return False
    if labelled:
        return not any(row[-1].startswith("[") and len(row[-1]) > 1 for row in rows)
    has_breaks = any(not line.strip() for line in lines)
    are_tags = all(len(row) == len(rows[0]) > 1 and " " not in row[0] for row in rows)
    return has_breaks and are_tags and 2 * len({row[-1] for row in rows}) <= len(rows)


def read_conll(origin: Input, reading: Reading, *, labelled: bool) -> Iterator[Sentence]:
    rows = _rows(origin)
    first = next((row for row in rows if row[1]), None)
    if first is None:
        return
    width, is_conllu = len(first[1]), _is_conllu(first[1])
    header = [plain_name(name) for name in first[1]]
    has_header = header[0] in WORD_NAMES and any(header[-1] in names for names in TAG_NAMES)
    names = CONLLU_COLUMNS if is_conllu else header if has_header else ()
    word = _position(origin, "column", reading.column or ("form" if is_conllu else "1"), names, width)
    wanted = reading.label_column or ("upos" if is_conllu else str(width))
    tag = _position(origin, "label_column", wanted, names, width) if labelled else None
    if tag == word:
        raise UserError(f"{origin.path}, line {first[0]}: there is no tag; put one after each word.")
    if labelled and not reading.label_column:
        origin.say(f"reading column {wanted!r} as data.label_column.")

    rows = rows if has_header else itertools.chain([first], rows)
    for is_filled, group in itertools.groupby(rows, key=lambda row: bool(row[1])):
        words, tags, places = list[str](), list[str](), list[str]()
        for number, cells in group if is_filled else ():
            place = f"{origin.path}, line {number}"
            if len(cells) != width or not cells[word] or (tag is not None and not cells[tag]):
                found = sum(map(bool, cells))
                raise UserError(f"{place}: expected {width} columns, found {found}; mend the line.")
            if len(places) == MAX_SENTENCE_WORDS:
                raise UserError(
                    f"{place}: a sentence may have {MAX_SENTENCE_WORDS:,} words at most; "
                    "put an empty line after each."
                )
            if not (is_conllu and _RANGE_OR_EMPTY_NODE.fullmatch(cells[0])):
                words.append(cells[word])
                tags.extend([] if tag is None else [cells[tag]])
                places.append(place)
        if words:
            yield Sentence(words, tags, places[0], places)


def _rows(origin: Input) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line but the comments; none between sentences."""
    cells: list[str] = []
    is_tabbed = _is_tabbed(origin)
    for number, line in origin.whole_lines():
        if cells or not _is_comment(line, is_tabbed):
            cells = [] if line.startswith(_DOCUMENT_START) or not line.strip() else _cells(line)
            yield number, cells


def _is_tabbed(origin: Input) -> bool:
    return any("\t" in line or _CONLLU_OPENING.match(line) for line in origin.start[:_SAMPLE_LINES])


def _is_comment(line: str, is_tabbed: bool) -> bool:
    """A word, too, may be # or a hashtag."""
    return bool(_COMMENT.match(line)) or (is_tabbed and line.startswith("#") and "\t" not in line)


def _cells(line: str) -> list[str]:
    # Only ASCII spaces part columns: a no-break space may be a word, or be in one.
    line = line.rstrip(" \t")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _is_conllu(cells: Sequence[str]) -> bool:
    return len(cells) == len(CONLLU_COLUMNS) and bool(re.fullmatch(r"1|1-\d+|0\.1", cells[0]))


def _position(origin: Input, setting: str, wanted: str, names: Sequence[str], width: int) -> int:
    if plain_name(wanted) in names:
        return names.index(plain_name(wanted))
    number = as_whole(wanted)
    if number is None or not 1 <= number <= width:
        raise UserError(
            f"{origin.path} has no column {wanted!r}; set --config.data.{setting} to a number from 1 to "
            f"{width}{f', or one of {listed(names)}' if names else ''}."
        )
    return number - 1
