"""Sets of `model` settings that several recipes share. Apply one with `config.model.update`."""

BERT_BLOCK = {
    "norm_place": "post",
    "norm_bias": True,
    "norm_epsilon": 1e-12,
    "learned_positions": True,
    "relative_positions": "none",
    "attention_bias": True,
    "gated": False,
    "ffn_bias": True,
    "dropout": 0.1,
    "attention_dropout": 0.1,
}
"""Devlin et al. 2019, without its token types."""

DEBERTA_BLOCK = BERT_BLOCK | {
    "norm_epsilon": 1e-7,
    "learned_positions": False,
    "relative_positions": "disentangled",
    "relative_buckets": 256,
    "relative_distance": 512,
    "relative_norm": True,
    "relative_shares_projections": True,
}
"""He et al. 2021, as v2 and v3 have it."""

T5_BLOCK = {
    "decoder": True,
    "embedding_norm": False,
    "relative_positions": "buckets",
    "relative_buckets": 32,
    "relative_distance": 128,
    "scale_attention": False,
    "norm": "rms",
    "norm_epsilon": 1e-6,
    "activation": "gelu_tanh",
    "tied_output": False,
    "init_by_fan_in": True,
}
"""Raffel et al. 2020, as v1.1 has it."""
