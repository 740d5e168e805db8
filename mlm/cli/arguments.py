"""Flags that several verbs share."""

import argparse
import itertools
import re
from typing import Any, NoReturn

from mlm.config import Config, load_config, override
from mlm.errors import UserError

_SETTING = re.compile(r"--(no)?config\.([^=]*)(?:=(.*))?", re.DOTALL)
# Editors turn two hyphens into a dash.
_FLAG = re.compile(r"--[A-Za-z]|[-\u2013\u2014]+[A-Za-z][\w.-]*=|[\u2013\u2014][a-z][\w-]*$")
_READING = {
    "column": ("", "the column that holds the text"),
    "documents": ("auto", "in plain text: line, paragraph or file"),
    "encoding": ("utf-8", "such as cp1252; by default utf-8"),
}
_TASK_READING = {
    "pair_column": "the column of the second text, the passage, the positive or the image vector",
    "label_column": "the column of the label, tags, answers, target or score",
    "negative_column": "the columns of hard negatives, with commas between",
    "labels": "the labels' names in the order in which the file numbers them, with commas between",
}
_USE = {
    "task": (str, "embed, with a model that was trained for something else"),
    "length": (int, "tokens that are read at once; by default as in training"),
    "stride": (int, "tokens from the start of one window on a long input to the next"),
    "prefix": (str, "text to put before each input, or each query"),
    "document_prefix": (str, "text to put before each document, when embedding"),
    "max_tokens": (int, "the longest answer or written text"),
    "beams": (int, "candidates to keep while writing a text"),
    "size": (int, "values of each vector to use"),
    "templates": (str, "prompts for zero-shot classes, such as 'a photo of a {}.|a {}', or a file of them"),
}


class Parser(argparse.ArgumentParser):
    """Also takes `--config.KEY=VALUE` for any key, anywhere on the line."""

    _takes_config = False

    def add_config(self, default: str = "") -> None:
        """Adds `--config`, and `--config.KEY` for each setting."""
        self.add_settings()
        self.add_argument(
            "--config",
            default=default,
            required=not default,
            help="a file or a shipped name, then optionally :SIZE",
        )

    def add_settings(self) -> None:
        """For a verb that names its configs in another way. They are left as typed, in `settings`."""
        self._takes_config = True
        self.epilog = "Change any setting with --config.KEY=VALUE; docs/reference/settings.md lists them."

    def add_model(self, *, required: bool = True) -> None:
        """Adds `--model`."""
        self.add_argument(
            "--model", required=required, help="a work directory, an exported one, or a hub NAME[@REVISION]"
        )

    def add_data(self, *, required: bool = True) -> None:
        """Adds `--data`, and the flags that say how it is read."""
        self.add_argument("--data", required=required, help="a file, directory, glob or comma-separated list")
        for name, (default, purpose) in _READING.items():
            # The readers' messages suggest the second spelling.
            self.add_argument(f"--{name}", f"--config.data.{name}", default=default, help=purpose)

    def add_task_options(self) -> None:
        """For `task_options`, beside those of `add_data`."""
        for name, purpose in _TASK_READING.items():
            self.add_argument(*_spellings(name), f"--config.data.{name}", help=purpose)
        for name, (kind, purpose) in _USE.items():
            self.add_argument(*_spellings(name), type=kind, help=purpose)
        self.add_argument("--abstains", action=argparse.BooleanOptionalAction, help="allow no answer")
        self.add_precision()

    def add_prefixes(self) -> None:
        """Adds `--prefix` and `--document_prefix`, for a verb that only embeds."""
        for name, kind in {"prefix": "query", "document_prefix": "document"}.items():
            self.add_argument(
                *_spellings(name), help=f"text to put before each {kind}, in place of the model's"
            )

    def add_method(self, passages: str) -> None:
        """Adds `--method`, and `--passages`, which is by default as `passages` says."""
        purpose = "dense (the default) compares vectors, bm25 words, and hybrid both"
        self.add_argument("--method", default="dense", choices=("dense", "bm25", "hybrid"), help=purpose)
        purpose = f"embed all of a long document, and not only its start; by default {passages}"
        self.add_argument("--passages", action=argparse.BooleanOptionalAction, help=purpose)

    def add_precision(self) -> None:
        """Adds `--precision`."""
        self.add_argument("--precision", default="float32", help="bfloat16, float16 or auto can be faster")

    def add_json(self) -> None:
        """Adds `--json`."""
        self.add_argument("--json", action="store_true", help="print JSON")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """With `add_config`, the result's `config` is loaded and has the typed settings."""
        if not self._takes_config:
            return self._parse_all(arguments)
        others, typed = _split_settings(arguments)
        if typed.get("data.train") == "":  # An unset shell variable must not start the demonstration.
            raise UserError("--config.data.train is empty; name the text, or leave the flag out.")
        parsed = self._parse_all(others)
        parsed.settings = typed
        if "config" not in parsed:
            return parsed
        config: Config = load_config(parsed.config)
        override(config, typed)
        parsed.config_name, parsed.config = parsed.config, config
        return parsed

    def _parse_all(self, arguments: list[str]) -> argparse.Namespace:
        parsed, extra = self.parse_known_args(arguments)
        # To argparse an unknown flag is a text if it holds a space, as in --qeury='two words'.
        values = list(vars(parsed).values())
        taken = values + [each for value in values if isinstance(value, list) for each in value]
        before_texts = itertools.takewhile(lambda each: each != "--", arguments)
        if stray := next((each for each in before_texts if _FLAG.match(each) and each in taken), None):
            raise UserError(
                f"there is no flag {stray}; see {self.prog} --help. If it is a text, put -- before it."
            )
        if not extra:
            return parsed
        if not extra[0].startswith("-"):
            raise UserError(f"{extra[0]} follows no flag; put a glob in quotes, or join files with commas.")
        if self._takes_config and re.match(r"--(\w+\.\w|seed\b|init\b)", extra[0]):
            raise UserError(f"there is no flag {extra[0]}; did you mean --config.{extra[0][2:]}?")
        raise UserError(f"there is no flag {extra[0]}; see {self.prog} --help.")

    def error(self, message: str) -> NoReturn:
        """Raises a `UserError`, where argparse would exit."""
        raise UserError(f"{message}; see {self.prog} --help.")


def _split_settings(arguments: list[str]) -> tuple[list[str], dict[str, str | None]]:
    others, typed, waiting = [], {}, list(arguments)
    while waiting:
        if not (setting := _SETTING.fullmatch(argument := waiting.pop(0))):
            others.append(argument)
            continue
        negated, key, value = setting.groups()
        if negated:
            value = "false"
        elif value is None and waiting and not waiting[0].startswith("--"):
            value = waiting.pop(0)
        typed[key] = value
    return others, typed


def one_text(texts: list[str]) -> str:
    """Bare words are those of a text typed without quotes."""
    if len(texts) > 1 and any(len(text.split()) > 1 for text in texts):
        raise UserError(f"this verb takes one text, and there are {len(texts)} arguments; put it in quotes.")
    return " ".join(texts)


def reading_options(arguments: argparse.Namespace) -> dict[str, str]:
    """The values of the flags that say how `--data` is read."""
    return {name: getattr(arguments, name) for name in _READING}


def record_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """How to read `--data` where each line or record is one text."""
    if arguments.documents not in ("auto", "line"):
        raise UserError(
            f"--documents={arguments.documents} does not apply here, where each line or record is one text."
        )
    return {"column": arguments.column, "encoding": arguments.encoding}


def task_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were typed, for `Pretrained.evaluate` and `Pretrained.predict_file`."""
    typed = {name: getattr(arguments, name) for name in (*_TASK_READING, *_USE, "abstains")}
    return reading_options(arguments) | {name: value for name, value in typed.items() if value is not None}


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))
