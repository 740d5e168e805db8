"""JSON files that are one document, such as SQuAD's or an array of records, rather than one a line."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlm.errors import UserError
from mlm.text.records import Record
from mlm.text.streams import SAMPLE_CHARACTERS

MAX_JSON_CHARACTERS = 256_000_000

_NOT_SPACE = re.compile(r"\S")
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)


class JsonObject(dict[str, Any]):
    line: int
    """Where it opens."""


def is_whole_json(first_line: str) -> bool:
    """Whether a file that starts so is something else than a complete record on each line."""
    line = first_line.strip()
    is_complete = line.endswith("}") and len(first_line) < SAMPLE_CHARACTERS - 1
    return line.startswith("[") or (line.startswith("{") and not is_complete)


def read_whole_json(lines: Iterable[tuple[int, str]], path: Path) -> Iterator[Record]:
    """The items of an array, or else the object. Several may follow each other, as `jq` prints them."""
    text = _join(lines, path)
    items = [item for value in _parse(text, path) for item in (value if isinstance(value, list) else [value])]
    is_one_line = len(items) > 1 and "\n" not in text.strip()
    for number, item in enumerate(items, 1):
        if not isinstance(item, JsonObject):
            raise UserError(f'{path}, item {number}: not an object; write each as {{"text": ...}}.')
        yield Record(item, path, number, "item") if is_one_line else Record(item, path, item.line)


def _join(lines: Iterable[tuple[int, str]], path: Path) -> str:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_JSON_CHARACTERS:
            raise UserError(
                f"{path}: a JSON document may hold {MAX_JSON_CHARACTERS:,} characters at most. "
                "Split it, or save it as JSONL, which may be of any size."
            )
    return "".join(parts)


def _parse(text: str, path: Path) -> Iterator[Any]:
    lines = _opening_lines(text)

    def locate(pairs: list[tuple[str, Any]]) -> JsonObject:
        found = JsonObject(pairs)
        found.line = next(lines)
        return found

    decoder, end = json.JSONDecoder(object_pairs_hook=locate, strict=False), 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            yield value
    except RecursionError as error:
        raise UserError(f"{path}: the JSON is nested too deeply; flatten it.") from error
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}: column {error.colno}); mend it."
        ) from error
    except ValueError as error:  # A number of thousands of digits.
        raise UserError(f"{path} is not valid JSON ({error}); mend it.") from error


def _opening_lines(text: str) -> Iterator[int]:
    """The line on which each object opens, in the order in which they close, as the decoder builds them."""
    opened, line, counted = [], 1, 0
    for token in _STRING_OR_BRACE.finditer(text):
        if token[0] == "{":
            line += text.count("\n", counted, token.start())
            counted = token.start()
            opened.append(line)
        elif token[0] == "}":
            yield opened.pop()
