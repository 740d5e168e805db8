"""Settings: their defaults, the sizes, and the checks that refuse a bad one before any work starts."""

from mlm.config.blocks import BERT_BLOCK, DEBERTA_BLOCK, T5_BLOCK
from mlm.config.defaults import (
    BUDGETS,
    TASK_LENGTHS,
    TEACHERS_OBJECTIVE,
    Config,
    default_config,
    flatten,
    inherits_shape,
)
from mlm.config.loading import load_config, override
from mlm.config.sizes import (
    SIZES,
    architecture_of,
    check_lengths,
    is_demonstration,
    longest_row,
    resolve,
    scale_of,
)

__all__ = [
    "BERT_BLOCK",
    "BUDGETS",
    "DEBERTA_BLOCK",
    "SIZES",
    "T5_BLOCK",
    "TASK_LENGTHS",
    "TEACHERS_OBJECTIVE",
    "Config",
    "architecture_of",
    "check_lengths",
    "default_config",
    "flatten",
    "inherits_shape",
    "is_demonstration",
    "load_config",
    "longest_row",
    "override",
    "resolve",
    "scale_of",
]
