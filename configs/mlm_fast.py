"""The best encoder for the time spent: `mlm_base.py` with more masks, single sentences and duplicate tokens.

    python main.py --config=configs/mlm_fast.py:mini --config.data.train='text/*.txt'

docs/results/speedrun.md has the model that it makes on two cores, and what each setting is worth.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.load_config(f"mlm_base:{size}")
    config.name = "mlm_fast"

    # Data: short texts beside long ones, as tasks have them.
    config.data.sentences = 0.6

    # Objective: masked LM at a falling rate, and whether each token has a duplicate in its text.
    config.masking.rate = 0.4
    config.masking.final_rate = 0.2
    config.masking.valid_rate = 0.15
    config.loss.duplicates = 1.0

    # Optimiser: Muon.
    config.train.learning_rate = 2e-3  # At every size, since Muon's step follows the width.
    config.optimizer.iterations = 3  # Of Newton-Schulz.
    if size == "mini":
        config.train.batch = 16
    return config
