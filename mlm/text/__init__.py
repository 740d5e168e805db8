"""Text in: readers, tokenizers and the token store. Nothing here imports JAX."""
