"""TinyBERT (Jiao et al. 2020): a narrow student learns a teacher's states and attention, layer by layer.

    python main.py --config=configs/tinybert.py    # a demonstration, which trains its own teacher
    python main.py --config=configs/tinybert.py --config.teacher=PRETRAINED --config.data.train='text/*.txt'
    python main.py --config=configs/tinybert.py --config.teacher=FINE_TUNED --config.data.train=train.tsv

The second is the general stage, and the third the task stage, whose `init` may be the second's student.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "tinybert"
    config.objective = "teacher"  # The teacher's own task, or else plain text.

    # Student: 4 x 312 for BERT-base.
    config.distil.depth_share = 4 / 12
    config.distil.width_share = 312 / 768

    # Transformer-layer distillation.
    config.distil.hidden = 1.0  # MSE of the hidden states, and of the embeddings' output.
    config.distil.attention = 1.0  # MSE of the attention scores.
    config.distil.soft = 0.0
    config.distil.hard = 0.0

    # Prediction-layer distillation, in the task stage alone.
    config.distil.prediction = 1.0
    config.distil.temperature = 1.0
    config.distil.final_share = 3 / 13  # Ten epochs on the layers, then three on the predictions.
    config.checkpoint.keep_best = False  # An early one has no trained head, whatever it scores.

    # Data augmentation by word replacement, likewise.
    config.distil.swap_rate = 0.4
    config.distil.swap_candidates = 15
    config.distil.swap_rounds = 30

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.train.warmup = 0.1
    return config
