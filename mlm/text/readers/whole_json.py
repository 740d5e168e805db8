"""JSON files that are one document, such as SQuAD's or an array of records, rather than one a line."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from mlm.errors import UserError
from mlm.text.readers.records import Lines, Record
from mlm.text.readers.streams import SAMPLE_CHARACTERS

MAX_JSON_CHARACTERS = 256_000_000

_NOT_SPACE = re.compile(r"\S")


def is_whole_json(first_line: str) -> bool:
    """Whether a file that starts so is something else than a complete record on each line."""
    line = first_line.strip()
    is_complete = line.endswith("}") and len(first_line) < SAMPLE_CHARACTERS - 1
    return line.startswith("[") or (line.startswith("{") and not is_complete)


def read_whole_json(lines: Lines, path: Path) -> Iterator[Record]:
    """The items of an array, or else the object. Several may follow each other, as `jq` prints them."""
    joined, decoder, items, end = io.StringIO(), json.JSONDecoder(strict=False), [], 0
    for _, line in lines:
        if joined.write(line) and joined.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{path} is JSON of over {MAX_JSON_CHARACTERS:,} characters; save it as JSONL.")
    text = joined.getvalue()
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            items += value if isinstance(value, list) else [value]
    except RecursionError as error:
        raise UserError(f"{path}: the JSON is nested too deeply; flatten it.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); mend it.") from error
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise UserError(f'{path}, item {number}: not an object; write each as {{"text": ...}}.')
        yield Record(item, path, number, "item")
