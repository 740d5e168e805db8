"""T5 on any input and target text (Raffel et al. 2020).

    python main.py --config=configs/text_to_text.py    # a demonstration on data/text_to_text/
    python main.py --config=configs/text_to_text.py --config.init=MODEL --config.data.train=pairs.tsv

Learning rate, length and budget follow the model and the examples: see docs/reference/tasks.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "text_to_text"
    config.objective = "text_to_text"

    config.task.target_length = 128  # The longest target, in tokens.
    config.model.update(mlm.T5_BLOCK)  # For a model that is made here.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    config.optimizer.beta2 = 0.999
    return config
