"""Vectors for search and similarity, from pairs, triples, scored pairs or a BEIR folder.

    python main.py --config=configs/embed.py    # a demonstration on data/embed/
    python main.py --config=configs/embed.py --config.init=MODEL --config.data.train=pairs.jsonl

Learning rate, length and budget follow the model and the examples: see docs/reference/tasks.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "embed"
    config.objective = "embed"

    # Objective: for pairs, InfoNCE with in-batch negatives.
    config.task.scale = 20.0  # The inverse temperature, on cosine similarities.
    config.task.sizes = ""  # Matryoshka dimensions, such as "64,256".

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    config.train.layer_decay = 0.9  # Layer-wise learning-rate decay.
    config.optimizer.beta2 = 0.999
    return config
