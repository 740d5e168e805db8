"""The span of a passage that answers a question, or that there is none (Devlin et al. 2019, section 4.2).

    python main.py --config=configs/answer.py    # a demonstration on data/answer/
    python main.py --config=configs/answer.py --config.init=MODEL --config.data.train=train-v2.0.json

Learning rate, length and budget follow the model and the examples: see docs/reference/tasks.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "answer"
    config.objective = "answer"

    config.task.question_length = 64  # The longest question, in tokens.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    config.train.layer_decay = 0.9  # Layer-wise learning-rate decay.
    config.optimizer.beta2 = 0.999
    return config
