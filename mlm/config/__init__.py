"""Settings: their defaults, the sizes, and the checks that refuse a bad one before any work starts."""

from mlm.config.defaults import (
    BERT_BLOCK,
    BUDGETS,
    DEBERTA_BLOCK,
    FURTHER_LOSSES,
    INFORMED_START,
    T5_BLOCK,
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
