"""Sentences with a tag for each word, or raw text to be tagged."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from mlm.errors import UserError
from mlm.tasks.labels import MISSING
from mlm.tasks.tag.conll import BLANK_WORDS, conll_records, is_conll, read_word_rows, tag_column, word_column
from mlm.tasks.tag.schemes import PLAIN, find_scheme, to_iob2
from mlm.tasks.tag.words import join_words, split_words
from mlm.text.readers.cells import as_list, as_text, as_whole, cell, text_in
from mlm.text.readers.columns import SENTENCE_ID_NAMES, SPAN_NAMES, TAG_NAMES, WORD_NAMES, plain_name
from mlm.text.readers.examples import Reading, Tagged
from mlm.text.readers.inputs import Input, Pipe, find_inputs, not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table


def read_tagged(source: str, reading: Reading, *, labelled: bool) -> Iterator[Tagged]:
    """Streams sentences. With tags, a file is read twice: first to learn how it marks entities."""
    files = (_tagged(x) if labelled else _sentences(x, labelled=False) for x in find_inputs(source, reading))
    examples = itertools.chain.from_iterable(files)
    return not_empty(examples, source) if labelled else examples


def _tagged(origin: Input) -> Iterator[Tagged]:
    first, second = _sentences(origin, labelled=True), _sentences(origin, labelled=True)
    if isinstance(origin, Pipe):  # It cannot be read twice.
        first, second = itertools.tee(first)
    scheme = find_scheme(sentence.tags or () for sentence in first)
    if scheme != PLAIN:
        origin.say(f"entities are tagged in {scheme}{'' if scheme == 'IOB2' else ', and read as IOB2'}.")
    return (x._replace(tags=to_iob2(x.tags, scheme, x.place_of)) for x in second if x.tags)


def _sentences(origin: Input, *, labelled: bool) -> Iterator[Tagged]:
    in_columns = is_conll(origin, labelled=labelled)
    records = conll_records(origin) if in_columns else map(_unnested, origin.records(needs_columns=labelled))
    if not (table := Table(origin, records)).sample:
        return iter(())
    words, tags = _columns(table, in_columns=in_columns, labelled=labelled)
    table.announce()
    if tags and _holds_objects(table, tags):
        return _read_spans(table, words, tags)
    is_split = plain_name(words) in (*WORD_NAMES, "form") or words in _lists(table, [words])
    by_word = all(as_list(x) is None and len(str(x).split()) < 2 for x in table.values(tags or words))
    lines = [record.line for record in table.sample]
    has_ends = table.find_id(SENTENCE_ID_NAMES) or len(lines) <= lines[-1] - lines[0]
    if by_word and tags and not (in_columns or has_ends) and len(lines) > 1:
        raise UserError(f"{origin.path} has one tag in each record; add a column called sentence_id.")
    if in_columns or (by_word and (tags or (is_split and has_ends))):
        sentences = read_word_rows(table, words, tags)
    else:
        sentences = (_sentence(table, record, words, tags, is_split=is_split) for record in table)
    names = table.class_names(tags or "")
    return (_with_names(sentence, names) for sentence in sentences) if tags else sentences


def _columns(table: Table, *, in_columns: bool, labelled: bool) -> tuple[str, str | None]:
    if in_columns and table.is_headerless:
        words = table.require("column", "the words", lambda: word_column(table))
        return words, table.find("label_column", lambda: tag_column(table)) if labelled else None
    recalled = [name for name in ("column", "label_column") if not getattr(table.reading, name)]
    has_tokens = any(_holds_objects(table, name) for name in table.taken["column"])  # Prodigy's.
    if has_tokens or (labelled and len(recalled) == 2 and not all(table.taken[name] for name in recalled)):
        table.taken |= {name: [] for name in recalled}  # The model's columns go together, or not at all.
    tags = table.find("label_column", lambda: _span_columns(table), *TAG_NAMES) if labelled else None
    table.aside = table.called(*TAG_NAMES, SPAN_NAMES)
    table.aside += [name for name in table.called(WORD_NAMES) if _holds_objects(table, tags or name)]
    rules = (WORD_NAMES, ["form"], ["text"], lambda: _lists(table, table.free()))
    words = table.find("column", *rules) or table.choose_texts(pair=False)[0]
    table.aside = []
    return words, table.require("label_column", "the tags", rules[-1], table.free) if labelled else None


def _span_columns(table: Table) -> list[str]:
    """Those that hold spans, unless the file has words with a list of tags as well."""
    named = table.called(*TAG_NAMES, SPAN_NAMES)
    spans = [name for name in named if _holds_objects(table, name)]
    if table.called(WORD_NAMES) and set(_lists(table, table.called(*TAG_NAMES))) - set(spans):
        return []
    filled = [name for name in spans if any(map(as_list, table.peek(name)))]
    return filled or [name for name in spans if plain_name(name) in SPAN_NAMES]


def _sentence(table: Table, record: Record, column: str, tag_column: str | None, *, is_split: bool) -> Tagged:
    if not (tag_column or is_split):
        return Tagged(text := text_in(record, column), split_words(text), None, record.place)
    words, tags = _items(record, column), _items(record, tag_column) if tag_column else None
    if tags is not None:
        if len(tags) != len(words):
            raise UserError(f"{record.place}: {len(words)} words have {len(tags)} tags; give one to each.")
        for word in words or [""]:
            if not word.strip():
                table.note(BLANK_WORDS, record)
        words, tags = (list(itertools.compress(each, map(str.strip, words))) for each in (words, tags))
    return Tagged(*join_words(words), tags, record.place)


def _lists(table: Table, columns: list[str]) -> list[str]:
    return [x for x in columns if not table.is_plain and None not in map(as_list, table.peek(x))]


def _holds_objects(table: Table, column: str) -> bool:
    """As spans and Prodigy's tokens are, unlike tags and words. Only spans can all be absent."""
    values = table.values(column)
    items = [item for value in values for item in as_list(value) or ()]
    are_absent = all(value in (None, "", [], "[]") for value in values)
    return are_absent or any(isinstance(item, list | tuple | dict) for item in items)


def _items(record: Record, column: str) -> list[str]:
    """A list of words or tags, or a text with spaces between them."""
    if (items := as_list(cell(record, column))) is None:
        return text_in(record, column).split()
    return [as_text(item, column, record.place) for item in items]


def _with_names(sentence: Tagged, names: Sequence[str]) -> Tagged:
    def named(position: int, tag: str) -> str:
        index = as_whole(tag)
        if len(tag) > 2 and MISSING.fullmatch(tag) and tag not in names:  # Shorter ones may tag punctuation.
            raise UserError(f"{sentence.place_of(position)}: the tag is missing ({tag!r}); give one.")
        if tag and (index is None or tag in names):
            return tag
        if index is None or not 0 <= index < len(names):
            raise UserError(
                f"{sentence.place_of(position)}: the tag {tag!r} has no name. List the tags in the order of "
                "their numbers, as in --config.data.labels=O,B-PER,I-PER."
            )
        return names[index]

    return sentence._replace(tags=[named(position, tag) for position, tag in enumerate(sentence.tags or ())])


def _unnested(record: Record) -> Record:
    """A task of Label Studio as its flat export has it. Without an annotation, its label is None."""
    if not isinstance(data := record.fields.get("data"), dict):
        return record
    try:
        done = (x["result"] for x in record.fields.get("annotations", ()) if not x.get("was_cancelled"))
        spans = [[x["value"] for x in parts if x.get("type", "labels").endswith("labels")] for parts in done]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{record.place}: the annotations are not as Label Studio writes them.") from error
    if any(sorted(map(str, each)) != sorted(map(str, spans[0])) for each in spans):
        raise UserError(f"{record.place}: its {len(spans)} annotations disagree; keep one.")
    return record._replace(fields=data | {"label": spans[0] if spans else None})


def _read_spans(table: Table, text_column: str, column: str) -> Iterator[Tagged]:
    """Words as `predict` splits them. A span that cuts one is refused, since no prediction could match it."""
    for record in table:
        value, verdict = record.fields.get(column), record.fields.get("answer")  # Prodigy's.
        is_done = value or verdict == "accept" or record.fields.get("annotation_id", value is not None)
        if verdict in ("reject", "ignore") or not is_done:
            table.note("records left out as rejected or not annotated", record)
            continue
        words = split_words(text := text_in(record, text_column))
        starts, ends = ({word[side]: at for at, word in enumerate(words)} for side in (0, 1))
        tags, spans = ["O"] * len(words), as_list(value or [])
        for span in [value] if spans is None else spans:
            if isinstance(span, dict) and span.get("answer") in ("reject", "ignore"):
                table.note("spans left out as rejected", record)
                continue
            start, end, name = _checked(span, text, record.place)
            named = f"{record.place}: the span {text[start:end][:40]!r} at {start}"
            if (first := starts.get(start)) is None or (last := ends.get(end)) is None:
                raise UserError(f"{named} cuts a word; extend it, or put a space at the cut.")
            if set(tags[first : last + 1]) != {"O"}:
                raise UserError(f"{named} overlaps another, and a word has one tag; remove one.")
            tags[first : last + 1] = [f"B-{name}", *[f"I-{name}"] * (last - first)]
        yield Tagged(text, words, tags, record.place)


def _checked(span: Any, text: str, place: str) -> tuple[int, int, str]:
    """Where it starts and ends, without spaces at its edges, and its label."""
    parts, quoted = span, None
    if isinstance(span, dict):
        names = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels"))
        parts, quoted = [span.get(one, span.get(other)) for one, other in names], span.get("text")
    match parts:
        case [first, after, (str() as name) | [str() as name]] if name.strip():
            start, end = (-1 if (at := as_whole(str(each))) is None else at for each in (first, after))
            inside = text[start:end] if 0 <= start < end <= len(text) else ""
            if inside.strip() and str(quoted or inside).split() == inside.split():
                return end - len(inside.lstrip()), start + len(inside.rstrip()), name.strip()
    raise UserError(f"{place}: {span!r:.80} is not a start and an end in the text's characters, and a label.")
