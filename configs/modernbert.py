"""ModernBERT (Warner et al. 2024): 30% masking, local and global layers, and a last phase of long rows.

The paper's base model is `--config.model.layers=22 --config.model.ffn_width=1152 --config.data.length=1024
--config.tokenizer.size=50368`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "modernbert"

    # Objective: masked LM.
    config.objective = "masked_lm"
    config.masking.rate = 0.3
    config.masking.valid_rate = 0.15

    # Architecture: pre-LN, RoPE, GeGLU, no biases; local and global attention alternate.
    config.tokenizer.kind = "bpe"
    config.model.window = 64  # A sliding window of 64 tokens to each side.
    config.model.global_every = 3
    config.model.rotary_base = 160_000.0  # RoPE's theta in global layers.
    config.model.local_rotary_base = 10_000.0

    # Optimiser: AdamW, with a warmup-stable-decay (WSD) schedule.
    config.optimizer.beta2 = 0.98
    config.optimizer.weight_decay = 0.0125
    config.train.decay = 0.15
    config.train.decay_shape = "sqrt"  # 1 - sqrt.

    # Context extension: the last 15% of steps have rows 8 times as long.
    config.train.long_share = 0.15
    config.train.long_factor = 8
    return config
