"""ELECTRA (Clark et al. 2020): a small generator replaces tokens, and the encoder finds out which.

The paper's base run is `--config.train.batch=256 --config.train.learning_rate=2e-4
--config.train.steps=766000`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "electra"

    # Objective: replaced token detection (RTD).
    config.objective = "replaced_tokens"
    config.masking.rate = 0.25 if size == "large" else 0.15
    config.masking.mask_share = 0.85
    config.masking.random_share = 0.0
    config.generator.embeddings = "shared"  # Tied between generator and discriminator.
    config.loss.detection = 50.0  # The discriminator's weight, lambda.

    # Architecture.
    config.tokenizer.kind = "wordpiece"
    config.model.update(mlm.BERT_BLOCK)  # Post-LN, learned absolute positions, GELU, dropout 0.1.
    config.model.token_types = 2
    config.start.update(mlm.INFORMED_START)  # `start.random=true` gives the paper's initialisation.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.999
    config.optimizer.weight_decay = 0.01
    return config
