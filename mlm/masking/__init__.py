"""Corruptions: pure, fixed-shape functions of a key and one row, for use under `jit` and `vmap`."""

from mlm.masking.tokens import choose_tokens, choose_words, corrupt_tokens, most_chosen, positions_of

__all__ = ["choose_tokens", "choose_words", "corrupt_tokens", "most_chosen", "positions_of"]
