"""What a model is trained to do. The loop is the same for all of them."""

from mlm.errors import UserError
from mlm.objectives.base import Objective
from mlm.objectives.masked_lm import MaskedLM, MaskingObjective
from mlm.objectives.replaced_tokens import ReplacedTokens
from mlm.objectives.span_corruption import SpanCorruption
from mlm.objectives.terms import Batch, Term
from mlm.plugins import find_plugin

__all__ = ["Batch", "MaskedLM", "MaskingObjective", "Objective", "ReplacedTokens", "SpanCorruption", "Term"]


def find_objective(name: str) -> type[Objective]:
    """A shipped objective by name, or one from outside the package as `module:Class`."""
    found = find_plugin("objective", name)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"objective={name} must be a subclass of mlm.objectives.Objective.")
    return found
