"""The one gate between a stored model and the code that it names."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from ml_collections import ConfigDict

from mlm.config.defaults import Config
from mlm.errors import UserError
from mlm.models.architecture import Architecture, HeadSpec

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ANY = "*"
_trusted = contextvars.ContextVar("trusted", default=frozenset[str]())


@contextlib.contextmanager
def trusting(*configs: Config, any_code: bool = False) -> Iterator[None]:
    """Inside, stored models may name what `configs` do, or `any_code`. Never pass a stored config."""
    names = {name for config in configs for name in (config.model.block, config.objective)}
    if any_code or any(config.trust_code for config in configs):
        names.add(_ANY)
    token = _trusted.set(_trusted.get() | names)
    try:
        yield
    finally:
        _trusted.reset(token)


def trusts_its_configs(function: _Function) -> _Function:
    """Runs `function` while `trusting` the configs among its arguments, alone or in a mapping."""

    @functools.wraps(function)
    def trusted(*arguments: Any, **options: Any) -> Any:
        groups = (x.values() if isinstance(x, Mapping) else [x] for x in (*arguments, *options.values()))
        with trusting(*(x for group in groups for x in group if isinstance(x, ConfigDict))):
            return function(*arguments, **options)

    return cast(_Function, trusted)


def check_trusted(source: object, architecture: Architecture, heads: Mapping[str, HeadSpec]) -> None:
    """Refuses the model stored at `source` if it names a `module:Class` that the user has not allowed."""
    names = {str(name) for name in (architecture.block, *(spec.task for spec in heads.values()))}
    if _ANY not in (trusted := _trusted.get()) and (code := sorted(n for n in names - trusted if ":" in n)):
        raise UserError(
            f"{source} needs the code {' and '.join(map(ascii, code))}, and importing that runs it. If you "
            "trust it, add --trust-code (in Python, trust_code=True in mlm.load or in the config)."
        )
