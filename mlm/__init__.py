"""Pretrain, adapt and ship text encoders with JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from mlm.errors import UserError

if TYPE_CHECKING:
    from mlm.analysis.compare.comparison import compare
    from mlm.analysis.report.page import report
    from mlm.analysis.suite import suite
    from mlm.api import load, train
    from mlm.config import (
        BERT_BLOCK,
        DEBERTA_BLOCK,
        INFORMED_START,
        T5_BLOCK,
        Config,
        default_config,
        load_config,
    )
    from mlm.inference.tower import TextTower
    from mlm.training.experiment import Experiment

_HOMES = {
    **dict.fromkeys(("BERT_BLOCK", "DEBERTA_BLOCK", "T5_BLOCK", "INFORMED_START"), "config"),
    **dict.fromkeys(("Config", "default_config", "load_config"), "config"),
    **dict.fromkeys(("load", "train"), "api"),
    "compare": "analysis.compare.comparison",
    "report": "analysis.report.page",
    "suite": "analysis.suite",
    "Experiment": "training.experiment",
    "TextTower": "inference.tower",
}
__all__ = sorted([*_HOMES, "UserError"])


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Late, so that `mlm.text` and `mlm.masking` can be imported without the rest.
    if name not in _HOMES:
        raise AttributeError(f"module 'mlm' has no attribute {name!r}")
    found = getattr(importlib.import_module(f"mlm.{_HOMES[name]}"), name)
    if _HOMES[name] != "config" and not isinstance(found, type):  # Each may read or write a checkpoint.
        from mlm.console import root_logger_kept

        found = root_logger_kept()(found)
    globals()[name] = found
    return found
