"""Sentences with a tag for each word, or raw text to be tagged."""

import itertools
from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.text.columns import TEXT_NAMES
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, as_text, as_whole, cell, split_names, text_in
from mlm.text.tasks.conll import Sentence, is_conll, read_conll
from mlm.text.tasks.examples import Reading, Tagged
from mlm.text.tasks.inputs import LINE, Input, Pipe, find_inputs, not_empty
from mlm.text.tasks.names import TAG_NAMES, WORD_NAMES, plain_name
from mlm.text.tasks.schemes import PLAIN, find_scheme, to_iob2
from mlm.text.tasks.tables import Table
from mlm.text.tasks.words import join_words, split_words


def read_tagged(source: str, reading: Reading, *, labelled: bool) -> Iterator[Tagged]:
    """Streams sentences. With tags, a file is read twice: first to learn how it marks entities."""
    read = _tagged if labelled else _untagged
    examples = (
        example for origin in find_inputs(source, reading.encoding) for example in read(origin, reading)
    )
    return not_empty(examples, source) if labelled else examples


def _untagged(origin: Input, reading: Reading) -> Iterator[Tagged]:
    if is_conll(origin, labelled=False):
        for sentence in read_conll(origin, reading, labelled=False):
            yield Tagged(*join_words(sentence.words), None, sentence.place)
        return
    table = Table(origin, origin.records(needs_columns=False))
    if not table.sample:
        return
    table.set_aside([name for tier in TAG_NAMES for name in table.called(tier)])
    column = LINE if table.is_plain else _word_column(table, reading)
    table.announce(reading)
    is_split = plain_name(column) in WORD_NAMES or (not table.is_plain and _holds_lists(table, column))
    for record in table:
        if is_split:
            yield Tagged(*join_words(_items(record, column)), None, record.place)
        else:
            text = text_in(record, column)
            yield Tagged(text, split_words(text), None, record.place)


def _tagged(origin: Input, reading: Reading) -> Iterator[Tagged]:
    first, second = _sentences(origin, reading), _sentences(origin, reading)
    if isinstance(origin, Pipe):  # It cannot be read twice.
        first, second = itertools.tee(first)
    scheme = find_scheme(sentence.tags for sentence in first)
    if scheme != PLAIN:
        origin.say(f"entities are tagged in {scheme}{'' if scheme == 'IOB2' else ', and read as IOB2'}.")
    for sentence in second:
        yield Tagged(
            *join_words(sentence.words), to_iob2(sentence.tags, scheme, sentence.place_of), sentence.place
        )


def _sentences(origin: Input, reading: Reading) -> Iterator[Sentence]:
    given = split_names(reading.labels)
    if is_conll(origin, labelled=True):
        yield from (_with_names(sentence, given) for sentence in read_conll(origin, reading, labelled=True))
        return
    table = Table(origin, origin.records(needs_columns=True))
    if not table.sample:
        return
    tags = table.find("label_column", reading.label_column, *map(table.called, TAG_NAMES))
    words = _word_column(table, reading)
    tags = tags or table.require("label_column", "the tags", "", _lists(table), table.free)
    if len(table.sample) > 10 and all(len(_items(record, tags)) == 1 for record in table.sample):
        raise UserError(
            f"{origin.path} has one tag in each record. Give each sentence as lists of words and tags, "
            "or as CoNLL columns: a word on each line, and an empty line after the last."
        )
    table.announce(reading)
    names = given or origin.class_names(tags)
    for record in table:
        sentence = Sentence(_items(record, words), _items(record, tags), record.place)
        if len(sentence.tags) != len(sentence.words):
            counts = f"{len(sentence.words)} words have {len(sentence.tags)} tags"
            raise UserError(f"{record.place}: {counts}; give one to each.")
        if sentence.words:
            yield _with_names(sentence, names)
        else:
            origin.say("sentences without words are left out.", warn=True)


def _word_column(table: Table, reading: Reading) -> str:
    guesses = (*map(table.called, (WORD_NAMES, ["text"], TEXT_NAMES)), _lists(table), table.prose())
    return table.require("column", "the words", reading.column, *guesses, table.free)


def _lists(table: Table) -> list[str]:
    return [name for name in table.free if _holds_lists(table, name)]


def _holds_lists(table: Table, column: str) -> bool:
    return all(as_list(value) is not None for value in table.values(column))


def _items(record: Record, column: str) -> list[str]:
    """A list of words or tags, or a text with spaces between them."""
    items = as_list(cell(record, column))
    if items is None:
        return text_in(record, column).split()
    return [as_text(item, column, record.place) for item in items]


def _with_names(sentence: Sentence, names: Sequence[str]) -> Sentence:
    def named(position: int, tag: str) -> str:
        index = as_whole(tag)
        if tag and (index is None or tag in names):
            return tag
        if index is None or not 0 <= index < len(names):
            raise UserError(
                f"{sentence.place_of(position)}: the tag {tag!r} has no name. List the tags in the order of "
                "their numbers, as in --config.data.labels=O,B-PER,I-PER."
            )
        return names[index]

    return sentence._replace(tags=[named(position, tag) for position, tag in enumerate(sentence.tags)])
