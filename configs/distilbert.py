"""DistilBERT (Sanh et al. 2019): half of a teacher's layers learn its predictions and its last states.

    python main.py --config=configs/distilbert.py    # a demonstration, which trains its own teacher
    python main.py --config=configs/distilbert.py --config.teacher=MODEL --config.data.train='text/*.txt'

From a fine-tuned teacher it learns that task, on the task's examples: see docs/how-to/distil.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "distilbert"
    config.objective = "teacher"  # The teacher's own task, or else masked LM.

    # Student.
    config.distil.depth_share = 1 / 2

    # Objective: the triple loss.
    config.distil.soft = 5.0  # Soft targets: the teacher's distribution.
    config.distil.soft_everywhere = False  # At the masked tokens alone. The paper has them at every token.
    config.distil.temperature = 2.0
    config.distil.hard = 2.0  # The masked-LM loss, or a task's own.
    config.distil.cosine = 1.0  # Between the last hidden states.

    # Optimiser: Adam, with warm-up and a linear decay.
    config.train.warmup = 0.05
    config.optimizer.weight_decay = 0.0
    config.optimizer.clip = 5.0  # Of the gradient's norm.
    return config
