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

    config.task.scale = 20.0  # Of cosines, before the softmax.
    config.task.sizes = ""  # Such as "64,256": the first so many values are then a vector too.

    config.train.warmup = 0.1
    config.train.layer_decay = 0.9
    config.optimizer.beta2 = 0.999
    return config
