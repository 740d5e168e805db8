"""A tag for each word: named entities or parts of speech.

    python main.py --config=configs/tag.py    # a demonstration on data/tag/
    python main.py --config=configs/tag.py --config.init=MODEL --config.data.train=train.conll

Learning rate, length and budget follow the model and the examples: see docs/reference/tasks.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "tag"
    config.objective = "tag"

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    config.train.layer_decay = 0.9  # Layer-wise learning-rate decay.
    config.optimizer.beta2 = 0.999
    return config
