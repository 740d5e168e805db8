"""RoBERTa (Liu et al. 2019): BERT with fresh masks, full rows, byte-level BPE and no sentence pairs.

The authors' base run is `--config.tokenizer.size=50265 --config.train.batch=2048
--config.train.learning_rate=5e-4 --config.train.steps=125000`.
docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "roberta"

    # Objective: masked LM with dynamic masking, and no next-sentence prediction.
    config.objective = "masked_lm"
    config.masking.rate = 0.15

    # Architecture.
    config.tokenizer.kind = "bpe"
    config.model.update(mlm.BERT_BLOCK)  # Post-LN, learned absolute positions, GELU, dropout 0.1.
    config.model.norm_epsilon = 1e-5
    config.model.token_types = 1
    config.model.offset_by_padding = True  # Position ids begin after the padding id, as in fairseq.
    config.start.update(mlm.INFORMED_START)  # `start.random=true` gives the paper's initialisation.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.98
    config.optimizer.epsilon = 1e-6
    config.optimizer.weight_decay = 0.01
    config.optimizer.clip = 0.0  # No gradient clipping.
    config.train.warmup = 0.08
    return config
