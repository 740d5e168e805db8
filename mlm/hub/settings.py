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
        if meanings is None:
            return _of_kind(key, value, int if default is _REQUIRED else type(default))
        return meanings[value] if value in list(meanings) else refuse(key, value, meanings)

    def write(value: Any, _: Architecture) -> Config:
        spellings = [value] if meanings is None else [name for name in meanings if meanings[name] == value]
        return {key: spellings[0]} if spellings else {}

    return Setting(read, write)


def _of_kind(key: str, value: Any, kind: type) -> Any:
    allowed, wanted = _KINDS[kind]
    if type(value) not in allowed:
        raise UserError(f"{key}={json.dumps(value)} must be {wanted}.")
    return value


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


def numbered_labels(count: int) -> tuple[str, ...]:
    """What transformers calls classes that were given no names."""
    return tuple(f"LABEL_{index}" for index in range(count))


def _read_labels(config: Config) -> tuple[str, ...]:
    if not (names := config.get("id2label")):
        return numbered_labels(config.get("num_labels", config.get("_num_labels", 2)))
    if set(names) != set(map(str, range(len(names)))):
        raise UserError(f"id2label must number its {len(names)} labels from 0, without gaps.")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _write_labels(labels: tuple[str, ...], _: Architecture) -> Config:
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


LABELLED: Options = {
    "outputs": Setting(
        lambda config: len(_read_labels(config)),
        lambda count, arch: _write_labels(numbered_labels(count), arch),
    ),
    "labels": Setting(_read_labels, lambda labels, arch: _write_labels(labels, arch) if labels else {}),
}
"""The options of a head that predicts classes."""


def _read_multi_label(config: Config) -> bool:
    if (kind := config.get("problem_type")) == "regression" and len(_read_labels(config)) > 1:
        raise UserError("problem_type=regression is supported for one label only.")
    return kind == "multi_label_classification"


def _write_outputs(count: int, architecture: Architecture) -> Config:
    kind = "regression" if count == 1 else "single_label_classification"
    return {**_write_labels(numbered_labels(count), architecture), "problem_type": kind}


CLASSIFYING: Options = {
    **LABELLED,
    "outputs": Setting(LABELLED["outputs"].read, _write_outputs),
    "multi_label": Setting(
        _read_multi_label, lambda many, _: {"problem_type": "multi_label_classification"} if many else {}
    ),
}
"""The options of a head that gives a whole text one class, several, or a number."""

ANSWERING: Options = {"outputs": Setting(lambda config: 2, LABELLED["outputs"].write)}
"""An answer's start and end. Transformers counts them as labels, so those of an earlier head must go."""

OVER_VOCABULARY: Options = {"outputs": entry("vocab_size"), "tied": entry("tie_word_embeddings", True)}
"""The options of a head that predicts tokens."""
