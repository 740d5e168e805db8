"""The least held-out loss for the time spent: `mlm_base.py` with more masks, small batches and one rate.

    python main.py --config=configs/mlm_fast.py:mini --config.data.train='text/*.txt'

docs/results/speedrun.md has the race against transformers, and what each setting is worth.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.load_config(f"mlm_base:{size}")
    config.name = "mlm_fast"

    # Objective: masked LM.
    config.masking.rate = 0.4
    config.masking.valid_rate = 0.15

    # Optimiser: Muon.
    config.train.learning_rate = 2e-3  # At every size, since Muon's step follows the width.
    config.optimizer.iterations = 3  # Of Newton-Schulz.
    if size == "mini":
        config.train.batch = 16
    return config
