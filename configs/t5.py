"""T5 v1.1 (Raffel et al. 2020): an encoder-decoder that writes out corrupted spans, trained by Adafactor.

The paper's base run is `--config.train.batch=128 --config.train.steps=524288`. docs/reference/recipes.md
lists where this departs from it, and the settings for v1.0.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "t5"

    # Objective: span corruption.
    config.objective = "span_corruption"
    config.masking.rate = 0.15  # The noise density.
    config.masking.mean_span = 3.0
    config.loss.z = 1e-4  # The z-loss, which keeps the softmax's normaliser near 1.

    # Architecture.
    config.model.update(mlm.T5_BLOCK)  # Encoder-decoder, RMSNorm, relative position buckets, GeGLU.

    # Optimiser.
    config.optimizer.kind = "adafactor"
    config.optimizer.weight_decay = 0.0
    config.optimizer.clip = 0.0  # Adafactor clips its updates instead.
    config.train.warmup = 0.0
    config.train.decay_shape = "inverse_sqrt"
    return config
