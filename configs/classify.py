"""One label, several, or a number, for a text or a pair: sentiment, topics, NLI, paraphrase, similarity.

    python main.py --config=configs/classify.py    # a demonstration on data/classify/
    python main.py --config=configs/classify.py --config.init=MODEL --config.data.train=reviews.csv

Learning rate, length and budget follow the model and the examples: see docs/reference/tasks.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "classify"
    config.objective = "classify"

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    config.train.layer_decay = 0.9  # Layer-wise learning-rate decay.
    config.optimizer.beta2 = 0.999
    return config
