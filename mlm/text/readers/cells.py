"""From what a record holds in a column to text, numbers and lists."""

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from mlm.errors import UserError, listed
from mlm.text.readers.records import Record

# 1,234 could be a thousand and more, so that comma is no decimal one.
_NUMBER = re.compile(r"([-+]?(?:(?:\d++\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|0,\d+|\d+,(?:\d{1,2}|\d{4,})))(\s?%)?")
_WHOLE = re.compile(r"([-+]?(?:0|[1-9]\d{0,17}))(\.0*)?")  # 01 is a code.
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+(?:e[-+]\d+)?|True|False""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")


def cell(record: Record, column: str) -> Any:
    """A record's value in a column, which it must have."""
    if column not in record.fields:
        raise UserError(f"{record.place}: there is no {column!r}, only {listed(record.fields)}; add it.")
    return record.fields[column]


def text_in(record: Record, column: str) -> str:
    """A record's text in a column, which it must have."""
    return as_text(cell(record, column), column, record.place)


def as_text(value: Any, column: str, place: str) -> str:
    """Text exactly as given, so that offsets hold. A null is empty, and a number is spelled out."""
    if isinstance(value, list | tuple | dict | bytes):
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

    >>> as_number("2.5"), as_number("2,5"), as_number("12.5%"), as_number("2,500"), as_number("nan")
    (2.5, 2.5, 0.125, None, None)
    """
    if not (match := _NUMBER.fullmatch(text)):
        return None
    number = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
    return number if math.isfinite(number) else None


def as_share(text: str) -> float | None:
    """A flag or a probability."""
    number = {"false": 0.0, "true": 1.0}.get(text.casefold(), as_number(text))
    return number if number is not None and 0 <= number <= 1 else None


def as_whole(text: str) -> int | None:
    """The whole number that `text` spells, if any; data frames write 1 as 1.0."""
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match else None


def as_value(value: Any) -> Any:
    """The list or object that a cell spells as JSON, Python or NumPy would, if any. Nothing is run.

    >>> as_value("['New' 'York']"), as_value("{'at': array([3], dtype=int32)}"), as_value("[sic]")
    (['New', 'York'], {'at': [3]}, '[sic]')
    """
    if not (isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}")):
        return value
    faults = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
    with contextlib.suppress(*faults):
        return json.loads(value)
    with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
        if _LIST.fullmatch(value):  # NumPy leaves the commas out.
            return [ast.literal_eval(item) for item in _ITEM.findall(value)]
        found = ast.literal_eval(_WithoutArrays().visit(ast.parse(value, mode="eval")))
        return found if isinstance(found, list | dict) else value
    return value


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = node.args and re.match(r"array$|np\.", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_array else node


def as_list(value: Any) -> list[Any] | None:
    """The list that a value is or spells, if any."""
    return found if isinstance(found := as_value(value), list) else None


def split_names(setting: str) -> list[str]:
    """The names in a comma-separated setting."""
    return [name.strip() for name in setting.split(",") if name.strip()]
