"""Corruptions: pure, fixed-shape functions of a key and one row, for use under `jit` and `vmap`."""

from mlm.masking.sampling import sample_tokens, swap_tokens
from mlm.masking.sentinels import NoisePlan, choose_noise, split_at_sentinels
from mlm.masking.spans import choose_spans, span_edges
from mlm.masking.tokens import Rate, choose_tokens, choose_words, corrupt_tokens, most_chosen, positions_of

__all__ = [
    "NoisePlan",
    "Rate",
    "choose_noise",
    "choose_spans",
    "choose_tokens",
    "choose_words",
    "corrupt_tokens",
    "most_chosen",
    "positions_of",
    "sample_tokens",
    "span_edges",
    "split_at_sentinels",
    "swap_tokens",
]
