"""A text tower for a frozen image model: locked-image tuning (Zhai et al. 2022).

    python main.py --config=configs/clip_text.py    # a demonstration on data/clip_text/
    python main.py --config=configs/clip_text.py --config.init=MODEL --config.data.train=pairs.parquet

Learning rate and budget follow the model and the examples: see docs/how-to/clip_text.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "clip_text"
    config.objective = "clip_text"

    # Objective: CLIP's contrastive loss.
    config.task.scale = 1 / 0.07  # The inverse temperature. It is learnt, and starts where CLIP's does.
    config.task.templates = ""  # For zero-shot accuracy, such as "a photo of a {}.|a sketch of a {}."

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.batch = 128  # The negatives are in-batch, so more is better.
    config.train.warmup = 0.1
    config.train.layer_decay = 0.9  # Layer-wise learning-rate decay.
    config.optimizer.beta2 = 0.999
    return config
