"""Entities as character spans, which doccano, Prodigy and Label Studio export."""

from collections.abc import Iterator
from typing import Any

from mlm.errors import UserError
from mlm.text.records import Record
from mlm.text.tasks.cells import as_list, text_in
from mlm.text.tasks.examples import Tagged
from mlm.text.tasks.tables import Table
from mlm.text.tasks.words import split_words


def unnested(record: Record) -> Record:
    """A task of Label Studio as its flat export has it. Without an annotation, its label is None."""
    if not isinstance(data := record.fields.get("data"), dict):
        return record
    try:
        done = [
            each["result"] for each in record.fields.get("annotations", ()) if not each.get("was_cancelled")
        ]
        spans = [
            [part["value"] for part in parts if part.get("type", "labels") == "labels"] for parts in done
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{record.place}: the annotations are not as Label Studio writes them.") from error
    if any(sorted(map(str, each)) != sorted(map(str, spans[0])) for each in spans):
        raise UserError(f"{record.place}: its {len(spans)} annotations disagree; keep one.")
    return record._replace(fields=data | {"label": spans[0] if spans else None})


def read_spans(table: Table, text_column: str, column: str) -> Iterator[Tagged]:
    """Words as `predict` splits them. A span that cuts one is refused, since no prediction could match it."""
    for record in table:
        value, answer = record.fields.get(column), record.fields.get("answer")  # Prodigy's verdict.
        if answer in ("reject", "ignore") or (value is None and answer != "accept"):
            table.note("records left out as rejected or not annotated", record)
            continue
        words = split_words(text := text_in(record, text_column))
        tags, starts, ends = (
            ["O"] * len(words),
            *({word[x]: at for at, word in enumerate(words)} for x in (0, 1)),
        )
        for span in as_list(value or []) or ([] if value in (None, "", "[]", []) else [value]):
            start, end, name = _checked(span, text, record.place)
            first, last, shown = (
                starts.get(start),
                ends.get(end),
                f"the span {text[start:end][:40]!r} at {start}",
            )
            if first is None or last is None:
                raise UserError(f"{record.place}: {shown} cuts a word; extend it, or put a space at the cut.")
            if set(tags[first : last + 1]) != {"O"}:
                raise UserError(
                    f"{record.place}: {shown} overlaps another, and a word has one tag; remove one."
                )
            tags[first : last + 1] = [f"B-{name}", *[f"I-{name}"] * (last - first)]
        yield Tagged(text, words, tags, record.place)


def _checked(span: Any, text: str, place: str) -> tuple[int, int, str]:
    """Where it starts and ends, without spaces at its edges, and its label."""
    parts, quoted = span, None
    if isinstance(span, dict):
        names = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels"))
        parts, quoted = [span.get(one, span.get(other)) for one, other in names], span.get("text")
    match parts:
        case [int() as start, int() as end, (str() as name) | [str() as name]] if (
            0 <= start < end <= len(text)
        ):
            inside = text[start:end]
            if name and inside.strip() and str(quoted or inside).split() == inside.split():
                return end - len(inside.lstrip()), start + len(inside.rstrip()), name
    raise UserError(
        f"{place}: {span!r:.80} is not a start and an end among the text's characters, and a label."
    )
