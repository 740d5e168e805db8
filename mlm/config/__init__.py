"""Settings: their defaults, the sizes, and the checks that refuse a bad one before any work starts."""

from mlm.config.defaults import BUDGETS, Config, default_config, flatten
from mlm.config.loading import load_config, override
from mlm.config.sizes import SIZES, architecture_of, is_demonstration, resolve, scale_of

__all__ = [
    "BUDGETS",
    "SIZES",
    "Config",
    "architecture_of",
    "default_config",
    "flatten",
    "is_demonstration",
    "load_config",
    "override",
    "resolve",
    "scale_of",
]
