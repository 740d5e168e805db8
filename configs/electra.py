"""ELECTRA (Clark et al. 2020): a small generator replaces tokens, and the encoder finds out which.

The paper's base run is `--config.train.batch=256 --config.train.learning_rate=2e-4
--config.train.steps=766000`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "electra"
    config.objective = "replaced_tokens"
    config.tokenizer.kind = "wordpiece"

    config.masking.rate = 0.25 if size == "large" else 0.15
    config.masking.mask_share = 0.85
    config.masking.random_share = 0.0
    config.generator.embeddings = "shared"
    config.loss.detection = 50.0

    config.model.update(mlm.BERT_BLOCK)
    config.model.token_types = 2

    config.optimizer.beta2 = 0.999
    return config
