"""Trains variants at an equal budget over several seeds, and ranks them."""

from mlm.analysis.compare.comparison import compare

__all__ = ["compare"]
