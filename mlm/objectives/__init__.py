"""What a model is trained to do. The loop is the same for all of them."""

import pkgutil

from mlm.config import Config
from mlm.errors import UserError, suggest
from mlm.objectives.base import Batch, Objective, Term
from mlm.objectives.masked_lm import MaskedLM
from mlm.objectives.masks import MaskingObjective
from mlm.objectives.replaced_tokens import ReplacedTokens
from mlm.objectives.span_corruption import SpanCorruption
from mlm.objectives.tasks import TASKS
from mlm.text.tokenizers import Tokenizer

__all__ = [
    "Batch",
    "MaskedLM",
    "MaskingObjective",
    "Objective",
    "ReplacedTokens",
    "SpanCorruption",
    "Term",
    "make_objective",
]

SHIPPED: dict[str, type[Objective]] = {
    "masked_lm": MaskedLM,
    "replaced_tokens": ReplacedTokens,
    "span_corruption": SpanCorruption,
    **TASKS,
}


def make_objective(config: Config, tokenizer: Tokenizer) -> Objective:
    return find_objective(config.objective)(config, tokenizer)


def find_objective(name: str) -> type[Objective]:
    """A shipped objective by name, or one from outside the package as `module:Class`."""
    if ":" not in name:
        if name not in SHIPPED:
            raise UserError(f"objective={name} is not known; {suggest(name, SHIPPED)}")
        return SHIPPED[name]
    try:
        found = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(f"objective={name} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"objective={name} must be a subclass of mlm.objectives.Objective.")
    return found
