"""From what a record holds in a column to text, numbers and lists."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

from mlm.errors import UserError
from mlm.text.records import Record

_NUMBER = re.compile(r"[-+]?(\d++\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,234 could be a thousand and more.
_WHOLE = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")


def cell(record: Record, column: str) -> Any:
    if column not in record.fields:
        raise UserError(f"{record.place}: there is no {column!r}, only {listed(record.fields)}; add it.")
    return record.fields[column]


def text_in(record: Record, column: str) -> str:
    return as_text(cell(record, column), column, record.place)


def as_text(value: Any, column: str, place: str) -> str:
    """Text exactly as given, so that offsets hold. A null is empty, and a number is spelled out."""
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{place}: {column!r} holds {type(value).__name__}, not text; mend it or choose another column."
        )
    text = "" if value is None else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: {column!r} holds half of a surrogate pair, {text[error.start]!a}; remove it."
        ) from error
    return text


def as_number(text: str) -> float | None:
    """The finite number that `text` spells, if any.

    >>> as_number("2.5"), as_number("2,5"), as_number("2,500"), as_number("nan")
    (2.5, 2.5, None, None)
    """
    if not (_NUMBER.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text)):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def as_whole(text: str) -> int | None:
    """The whole number that `text` spells, if any; data frames write 1 as 1.0."""
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match else None


def as_list(value: Any) -> list[Any] | None:
    """A list, or the flat one that a cell spells as JSON, Python or NumPy would; otherwise None.

    >>> as_list("['New' 'York']"), as_list("[3, 0]"), as_list("[sic]")
    (['New', 'York'], [3, 0], None)
    """
    if isinstance(value, str) and _LIST.fullmatch(value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in _ITEM.findall(value)]
    return value if isinstance(value, list) else None


def split_names(setting: str) -> list[str]:
    return [name.strip() for name in setting.split(",") if name.strip()]


def listed(names: Iterable[str], most: int = 20) -> str:
    """Names from a user's file, fit for a message."""
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", ..." if len(names) > most else "")
