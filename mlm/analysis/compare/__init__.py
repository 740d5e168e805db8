"""Trains recipes at an equal budget over several seeds, and ranks them."""

from mlm.analysis.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
