"""DeBERTa (He et al. 2021): disentangled attention, in its v2 form, and the enhanced mask decoder.

The paper's base run is `--config.train.batch=2048 --config.train.learning_rate=2e-4
--config.train.steps=1e6`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "deberta"

    # Objective: masked LM.
    config.objective = "masked_lm"
    config.masking.rate = 0.15
    config.heads.mask_decoder = True  # The enhanced mask decoder (EMD), which adds absolute positions.

    # Architecture.
    config.model.update(mlm.DEBERTA_BLOCK)  # Post-LN, disentangled attention over relative positions.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.999
    return config
