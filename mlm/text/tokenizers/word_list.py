"""Reading the words that `tokenizer.add_words` names."""

import os
import re
from pathlib import Path

from mlm.errors import UserError

_TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
# Signs of columns or of a list on one line. A comma inside a word (1,25-diol) is neither.
_NOT_ONE_WORD = re.compile(r"[\x00-\x1f]|[,;](\s|$)|[^\W\d]{2}[,;]|^[#*•-]\s")


def read_words(setting: str) -> list[str]:
    """`setting` is a UTF-8 file with a word or phrase on each line, or else words between commas.

    >>> read_words("stent, mg/dL")
    ['stent', 'mg/dL']
    """
    if os.path.isfile(path := os.path.expanduser(setting)):  # noqa: PTH111, PTH113 (Path's raise on long names)
        return _read_file(Path(path))
    words = [word.strip() for word in setting.split(",") if word.strip()]
    if any(map(_is_like_a_path, words)):
        raise UserError(
            f"tokenizer.add_words: there is no file {setting}; give one, or words between commas."
        )
    return words


def _is_like_a_path(word: str) -> bool:
    """Words have slashes and dots too (mg/dL, Node.js), so those alone do not tell."""
    return word.startswith(("/", "./", "../", "~/")) or word.lower().endswith((".txt", *_TABLE_ENDINGS))


def _read_file(path: Path) -> list[str]:
    if path.suffix.lower() in _TABLE_ENDINGS:
        raise UserError(f"tokenizer.add_words: {path} must be plain text (.txt) with a word on each line.")
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"tokenizer.add_words: {path} is not UTF-8 text; save it as such.") from error
    for number, line in enumerate(lines, 1):
        if _NOT_ONE_WORD.search(line):
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} is not one word; put each on a line, alone."
            )
    if not any(lines):
        raise UserError(f"tokenizer.add_words: {path} holds no words.")
    return [line for line in lines if line]
