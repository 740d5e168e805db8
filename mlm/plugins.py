"""Turns a short shipped name, or `module:name`, into the class or function that it stands for."""

import functools
import importlib
import inspect
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlm.errors import UserError, suggest

SHIPPED: dict[str, dict[str, str]] = {
    "objective": {
        "masked_lm": "mlm.objectives.masked_lm:MaskedLM",
        "replaced_tokens": "mlm.objectives.replaced_tokens:ReplacedTokens",
        "span_corruption": "mlm.objectives.span_corruption:SpanCorruption",
        "classify": "mlm.tasks.classify.few_shot:Classification",
        "tag": "mlm.tasks.tag.objective:Tagging",
        "answer": "mlm.tasks.answer.objective:Answering",
        "text_to_text": "mlm.tasks.text_to_text.objective:TextToText",
        "embed": "mlm.tasks.embed.objective:Embedding",
        "embed_adapt": "mlm.tasks.embed_adapt.objective:Adaptation",
        "clip_text": "mlm.tasks.clip_text.objective:LockedImage",
    },
    "model.block": {"transformer": "mlm.models.encoder:Block"},
    "optimizer.kind": {name: f"mlm.optim.optimizer:{name}" for name in ("adamw", "adafactor", "muon")},
    "train.decay_shape": {name: f"mlm.optim.schedule:{name}" for name in ("linear", "sqrt", "cosine")},
    "callbacks": {"wandb": "mlm.workdir.trackers:WandB", "mlflow": "mlm.workdir.trackers:MLflow"},
}
"""For each setting that takes a plug-in, what its short names stand for."""

_users_modules = {"<run_path>"}  # As `runpy` names a config file.


def is_users_fault(error: BaseException) -> bool:
    """Whether `error` came through a config file or a plug-in, and so should show its traceback."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module in _users_modules for module in modules)


def find_plugin(setting: str, name: str) -> Any:
    """Imports what `setting=name` names. A fault inside the user's module keeps its own traceback.

    >>> find_plugin("objective", "math:sqrt")(9)
    3.0
    """
    module, _, attribute = SHIPPED[setting].get(name, name).partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        raise UserError(f"{setting}={name} is not known; {suggest(name, SHIPPED[setting])}")
    if (top := module.partition(".")[0]) != "mlm":
        _users_modules.add(module)
    if (Path(top).is_dir() or Path(f"{top}.py").is_file()) and not (top in sys.modules or find_spec(top)):
        sys.path.append(str(Path.cwd()))  # Only now, or any file here could stand in for an optional library.
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"{setting}={name} cannot be imported: {error}. Keep it in the current directory, beside the "
            "config, or on PYTHONPATH."
        ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), imported)
    except AttributeError as error:
        raise UserError(f"{setting}={name} cannot be imported: {error}.") from error


def call_plugin(plugin: Any, *arguments: Any, **offered: Any) -> Any:
    """Calls `plugin` with the `arguments`, and with those of the `offered` ones that its signature names."""
    wanted = inspect.signature(plugin).parameters
    return plugin(*arguments, **{name: value for name, value in offered.items() if name in wanted})
