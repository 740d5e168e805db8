"""Sentences with a tag for each word, or raw text to be tagged."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from mlm.errors import UserError
from mlm.text.columns import TAG_NAMES, TEXT_NAMES, WORD_NAMES
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, as_text, as_whole, cell, split_names, text_in
from mlm.text.tasks.conll import Sentence, is_conll, read_conll
from mlm.text.tasks.examples import Reading, Tagged
from mlm.text.tasks.inputs import LINE, Input, Pipe, find_inputs, not_empty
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
            yield Tagged(*join_words(sentence.words), None, sentence.places[0])
        return
    table = Table(origin, origin.records(needs_columns=False))
    if not table.sample:
        return
    column = LINE if table.is_plain else _word_column(table, reading)
    table.announce(reading)
    are_split = column in _lists(table) or column in _word_names(table)
    for record in table:
        if are_split:
            yield Tagged(*join_words(_items(record, column)), None, record.place)
        else:
            text = text_in(record, column)
            yield Tagged(text, split_words(text), None, record.place)


def _tagged(origin: Input, reading: Reading) -> Iterator[Tagged]:
    read: Callable[[], Iterable[Sentence]] = lambda: _sentences(origin, reading)  # noqa: E731
    if isinstance(origin, Pipe):
        read = list(read()).copy
    scheme = find_scheme(sentence.tags for sentence in read())
    if scheme != PLAIN:
        origin.say(f"entities are tagged in {scheme}{'' if scheme == 'IOB2' else ', and read as IOB2'}.")
    for words, tags, places in read():
        yield Tagged(
            *join_words(words), to_iob2(tags, scheme, places.__getitem__), places[0].removesuffix(", word 1")
        )


def _sentences(origin: Input, reading: Reading) -> Iterator[Sentence]:
    given = split_names(reading.labels)
    if is_conll(origin, labelled=True):
        # A column of numbers, such as the heads of a parse, may be meant as it is.
        sentences = read_conll(origin, reading, labelled=True)
        yield from (_with_names(sentence, given) if given else sentence for sentence in sentences)
        return
    table = Table(origin, origin.records(needs_columns=True))
    if not table.sample:
        return
    tags = table.find("label_column", reading.label_column, *map(table.called, TAG_NAMES))
    words = _word_column(table, reading)
    tags = tags or table.require(
        "label_column", "the tags", "", [name for name in _lists(table) if name != words]
    )
    table.announce(reading)
    names = given or origin.class_names(tags)
    for record in table:
        sentence = Sentence(items := _items(record, words), _items(record, tags), _places(record, len(items)))
        if len(sentence.tags) != len(items):
            raise UserError(
                f"{record.place}: {len(items)} words have {len(sentence.tags)} tags; give one to each."
            )
        if items:
            yield _with_names(sentence, names)
        else:
            origin.say("sentences without words are left out.", warn=True)


def _word_column(table: Table, reading: Reading) -> str:
    lists = [name for name in _lists(table) if not any(name in table.called(names) for names in TAG_NAMES)]
    guesses = (_word_names(table), table.called(["text"]), table.called(TEXT_NAMES), lists, table.prose())
    return table.require("column", "the words", reading.column, *guesses, table.free)


def _word_names(table: Table) -> list[str]:
    return [name for name in table.columns if name.strip().casefold() in WORD_NAMES]


def _lists(table: Table) -> list[str]:
    columns = [] if table.is_plain else [*table.taken.get("column", []), *table.free]
    return [name for name in columns if all(as_list(value) is not None for value in table.values(name))]


def _items(record: Record, column: str) -> list[str]:
    """A list of words or tags, or a text with spaces between them."""
    items = as_list(cell(record, column))
    if items is None:
        return text_in(record, column).split()
    return [as_text(item, column, record.place) for item in items]


def _places(record: Record, count: int) -> list[str]:
    place = record.place
    return [f"{place}, word {number + 1}" for number in range(count)]


def _with_names(sentence: Sentence, names: Sequence[str]) -> Sentence:
    def named(tag: str, place: str) -> str:
        index = None if tag in names else as_whole(tag)
        if not tag:
            raise UserError(f"{place}: the tag is empty; give one.")
        if index is not None and not 0 <= index < len(names):
            raise UserError(
                f"{place}: the tag {tag} has no name. List them all in the order of their numbers, "
                "as in --config.data.labels=O,B-PER,I-PER."
            )
        return tag if index is None else names[index]

    return sentence._replace(tags=list(map(named, sentence.tags, sentence.places)))
