"""Entities as character spans, which doccano, Prodigy and Label Studio export."""

from collections.abc import Iterator
from typing import Any

from mlm.errors import UserError
from mlm.tasks.tag.words import split_words
from mlm.text.readers.cells import as_list, as_whole, text_in
from mlm.text.readers.examples import Tagged
from mlm.text.readers.records import Record
from mlm.text.readers.tables import Table


def unnested(record: Record) -> Record:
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


def read_spans(table: Table, text_column: str, column: str) -> Iterator[Tagged]:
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
