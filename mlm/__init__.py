"""Pretrain, adapt and ship text encoders with JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from mlm.errors import UserError

if TYPE_CHECKING:
    from mlm.analysis.compare import compare
    from mlm.analysis.report import report
    from mlm.analysis.suite import suite
    from mlm.api import load, train
    from mlm.config import BERT_BLOCK, DEBERTA_BLOCK, T5_BLOCK, Config, default_config, load_config
    from mlm.inference.tower import TextTower
    from mlm.training.experiment import Experiment

__all__ = [
    "BERT_BLOCK",
    "DEBERTA_BLOCK",
    "T5_BLOCK",
    "Config",
    "Experiment",
    "TextTower",
    "UserError",
    "compare",
    "default_config",
    "load",
    "load_config",
    "report",
    "suite",
    "train",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Late, so that `mlm.text` and `mlm.masking` can be imported without the rest.
    if name not in __all__:
        raise AttributeError(f"module 'mlm' has no attribute {name!r}")
    homes = {
        "load": "mlm.api",
        "train": "mlm.api",
        "suite": "mlm.analysis.suite",
        "compare": "mlm.analysis.compare",
        "report": "mlm.analysis.report",
        "Experiment": "mlm.training.experiment",
        "TextTower": "mlm.inference.tower",
    }
    found = getattr(importlib.import_module(homes.get(name, "mlm.config")), name)
    if name in homes and not isinstance(found, type):  # Each of these may read or write a checkpoint.
        from mlm.console import root_logger_kept

        found = root_logger_kept()(found)
    globals()[name] = found
    return found
