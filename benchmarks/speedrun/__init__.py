"""The race to a held-out loss between `configs/mlm_fast.py` and two recipes in transformers."""
