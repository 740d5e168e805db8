"""RoBERTa (Liu et al. 2019): BERT with fresh masks, full rows, byte-level BPE and no sentence pairs.

The authors' base run is `--config.tokenizer.size=50265 --config.train.batch=2048
--config.train.learning_rate=5e-4 --config.train.steps=125000`.
docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "roberta"
    config.tokenizer.kind = "bpe"

    config.masking.rate = 0.15

    config.model.update(mlm.BERT_BLOCK)
    config.model.norm_epsilon = 1e-5
    config.model.token_types = 1
    config.model.offset_by_padding = True

    config.optimizer.beta2 = 0.98
    config.optimizer.clip = 0.0
    config.train.warmup = 0.08
    return config
