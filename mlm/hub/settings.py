"""Two-way links between our options and the entries of a Hugging Face `config.json`."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from mlm.errors import UserError
from mlm.models.architecture import Architecture

Config = Mapping[str, Any]

_REQUIRED = object()
_KINDS: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
}


@dataclasses.dataclass(frozen=True)
class Setting:
    """How one option is read from a config, and which entries its value becomes."""

    read: Callable[[Config], Any]
    write: Callable[[Any, Architecture], Config] = lambda value, architecture: {}


Options = Mapping[str, Any]
"""By the name of each option, a `Setting` or else the one value that a family allows."""


def entry(key: str, default: Any = _REQUIRED, meanings: Mapping[Any, Any] | None = None) -> Setting:
    """An option that is one entry. `default` is transformers'; `meanings` turns their values into ours.

    Without `meanings`, a value must be of the default's kind; with no default either, a whole number.

    >>> entry("pooling", "cls", {"cls": "first", "mean": "mean"}).read({})
    'first'
    """

    def read(config: Config) -> Any:
        value = config[key] if default is _REQUIRED else config.get(key, default)
        if meanings is not None:
            return meanings[value] if value in list(meanings) else refuse(key, value, meanings)
        allowed, wanted = _KINDS[int if default is _REQUIRED else type(default)]
        if type(value) not in allowed:
            raise UserError(f"{key}={json.dumps(value)} must be {wanted}.")
        return value

    def write(value: Any, _: Architecture) -> Config:
        spellings = [value] if meanings is None else [name for name in meanings if meanings[name] == value]
        return {key: spellings[0]} if spellings else {}

    return Setting(read, write)


def refuse(key: str, value: Any, supported: Iterable[str] = ()) -> NoReturn:
    """Raises the error for a config entry whose value is not supported."""
    choices = f"; these are: {', '.join(supported)}" if supported else ""
    raise UserError(f"{key}={json.dumps(value)} is not supported{choices}.")


def demand(config: Config, **only: Any) -> None:
    """Refuses any of these entries that is set to another value."""
    for key, value in only.items():
        if config.get(key) not in (None, value):
            refuse(key, config[key])


@contextlib.contextmanager
def blaming(path: Path, cure: str = "") -> Iterator[None]:
    """Turns whatever goes wrong while the entries of a file are read into a message that names it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error} {cure}".rstrip()) from error
    except KeyError as error:
        raise UserError(f"{path} lacks the entry {error}.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise UserError(f"{path} holds a value of the wrong kind ({error}).") from error


def read_options(options: Options, config: Config) -> dict[str, Any]:
    """The value of each option under `config`."""
    return {name: each.read(config) if isinstance(each, Setting) else each for name, each in options.items()}


def write_options(options: Options, values: object, architecture: Architecture) -> dict[str, Any]:
    """The entries that come closest to `values`; only reading them back shows whether they are exact."""
    entries: dict[str, Any] = {}
    for name, each in options.items():
        if isinstance(each, Setting):
            entries |= each.write(getattr(values, name), architecture)
    return entries


ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
