"""Flags that several verbs share."""

import argparse
import re
from typing import NoReturn

from mlm.config import Config, load_config, override
from mlm.errors import UserError

_SETTING = re.compile(r"--(no)?config\.([^=]*)(?:=(.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Also takes `--config.KEY=VALUE` for any key, anywhere on the line."""

    _takes_config = False

    def add_config(self) -> None:
        self._takes_config = True
        self.add_argument("--config", required=True, help="a file or a shipped name, then optionally :SIZE")
        self.epilog = "Change any setting with --config.KEY=VALUE; docs/configuration.md lists them."

    def add_model(self, *, required: bool = True) -> None:
        self.add_argument(
            "--model", required=required, help="a work directory, an exported one or a hub name"
        )

    def add_data(self, *, required: bool = True) -> None:
        self.add_argument("--data", required=required, help="a file, directory, glob or comma-separated list")
        self.add_argument("--column", default="", help="the column that holds the text")
        self.add_argument("--documents", default="auto", help="in plain text: line, paragraph or file")
        self.add_argument("--encoding", default="utf-8")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """With `add_config`, the result's `config` is loaded and has the typed settings."""
        if not self._takes_config:
            return self.parse_args(arguments)
        others, typed = _split_settings(arguments)
        parsed = self.parse_args(others)
        config: Config = load_config(parsed.config)
        override(config, typed)
        parsed.config_name, parsed.config = parsed.config, config
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help.")


def _split_settings(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    others, typed, waiting = [], {}, list(arguments)
    while waiting:
        if not (setting := _SETTING.fullmatch(argument := waiting.pop(0))):
            others.append(argument)
            continue
        negated, key, value = setting.groups()
        if negated:
            value = "false"
        elif value is None:
            value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "true"
        typed[key] = value
    return others, typed


def reading_options(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: getattr(arguments, name) for name in ("column", "documents", "encoding")}
