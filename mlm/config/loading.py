"""Finds a config file, runs it, and applies settings typed as text."""

import re
import runpy
import sys
import traceback
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mlm.config.defaults import BUDGETS, Config, default_config, flatten
from mlm.errors import UserError, suggest
from mlm.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def load_config(name: str) -> Config:
    """Loads a file, or a shipped config by name; `:SIZE` may follow either.

    >>> load_config("mlm_base:mini").size
    'mini'
    """
    source, size = split_size(name)
    path = _find(source)
    if (directory := path.resolve().parent) != SHIPPED and str(directory) not in sys.path:
        sys.path.append(str(directory))  # As for a script, so that a config can name an objective beside it.
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config(*filter(None, [size])) if callable(get_config) else None
    except Exception as error:
        _refuse_if_mistaken(path, error)
        raise
    if not isinstance(config, ConfigDict) or flatten(default_config()).keys() - flatten(config).keys():
        raise UserError(f"{path} must define get_config(size), returning a changed mlm.default_config(size).")
    return config


def _refuse_if_mistaken(path: Path, error: Exception) -> None:
    """A bad key or value takes one line, as does a file that is no config. Other faults keep their trace."""
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    is_of_a_setting = frames[-1][0].f_globals.get("__name__", "").startswith("ml_collections.")
    is_of_code = lines or (isinstance(error, SyntaxError) and path.suffix == ".py")
    if is_of_a_setting or isinstance(error, UserError) or not is_of_code:
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {' '.join(str(error).split())}") from error


def split_size(name: str) -> tuple[str, str]:
    """Splits `CONFIG[:SIZE]` into its two parts."""
    with_size = re.fullmatch(r"(.+):([\w-]*)", name)
    return (with_size[1], with_size[2]) if with_size else (name, "")


def _find(source: str) -> Path:
    path = user_path(source)
    if path.is_file():
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.py"))}
    if path.parent in (Path(), Path("configs")) and path.stem in shipped:
        return shipped[path.stem]
    raise UserError(f"there is no config {source}; {suggest(path.stem, shipped)}")


def override(config: Config, typed: Mapping[str, str | None]) -> None:
    """Sets dotted keys from text; None is a bare flag. A typed budget replaces the config's own."""
    known = flatten(config)
    if any(f"train.{name}" in typed for name in BUDGETS):
        for name in BUDGETS:
            config.train[name] = None
    for key, text in typed.items():
        if key not in known:
            namesakes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = suggest(key, namesakes or known, otherwise="docs/reference/settings.md lists them all.")
            raise UserError(f"there is no setting {key}; {hint}")
        if key == "size" and text != config.size:  # `get_config` has run, and may have acted on the size.
            raise UserError(
                f"size={text} cannot be set afterwards, since a config's other settings follow from it; put "
                f"it after the config's name, as in --config={config.name}:{text or 'SIZE'}."
            )
        section, _, leaf = key.rpartition(".")
        holder = config[section] if section else config
        holder[leaf] = _parse(key, text, holder.get_type(leaf))


def _parse(key: str, text: str | None, kind: type) -> Any:
    if text is None:
        if kind is not bool:
            raise UserError(f"{key} needs a value, as in --config.{key}=VALUE.")
        return True
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if kind is int:
            number = Decimal(text)  # Takes 1e6 and 1_000_000, exactly.
            if abs(number) > 10**18 or number != int(number):
                raise ValueError
            return int(number)
        if kind in (float, str):
            return kind(text)
    except (ArithmeticError, KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key}={text} must be {wanted}.") from None
    raise UserError(f"{key} is a {kind.__name__}, which only a config file can set.")
