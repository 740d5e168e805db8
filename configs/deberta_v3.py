"""DeBERTa v3 (He et al. 2023): replaced-token detection with gradient-disentangled embedding sharing.

The paper's base run is `--config.tokenizer.size=128000 --config.train.batch=8192
--config.train.learning_rate=6e-4 --config.train.steps=5e5`. docs/reference/recipes.md lists where
this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "deberta_v3"

    # Objective: replaced token detection (RTD).
    config.objective = "replaced_tokens"
    config.masking.rate = 0.15
    config.masking.mask_share = 1.0
    config.masking.random_share = 0.0
    config.generator.width_share = 1.0  # The generator is as wide as the discriminator, and half as deep.
    config.generator.depth_share = 0.5
    config.generator.embeddings = "disentangled"  # Gradient-disentangled embedding sharing (GDES).
    config.heads.mask_decoder = True  # The enhanced mask decoder (EMD).
    config.heads.detector_sees_first = True  # The discriminator's head also reads the state of [CLS].
    config.loss.detection = 10.0  # The discriminator's weight, as in the authors' code.

    # Architecture.
    config.model.update(mlm.DEBERTA_BLOCK)  # Post-LN, disentangled attention over relative positions.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.98
    return config
