"""BERT's masked-token objective (Devlin et al. 2019, section 3.1) on today's block (Warner et al. 2024).

    python main.py --config=configs/mlm_base.py                                        # a demonstration
    python main.py --config=configs/mlm_base.py --config.data.train='text/*.txt'       # 12 x 768
    python main.py --config=configs/mlm_base.py:mini --config.data.train='text/*.txt'  # 4 x 256

Shape, vocabulary, batch, learning rate and budget follow the size: see docs/reference/settings.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "mlm_base"

    # Objective: masked LM, 80/10/10.
    config.objective = "masked_lm"
    config.masking.rate = 0.15
    config.masking.mask_share = 0.8
    config.masking.random_share = 0.1  # The last tenth is kept as it is, and still predicted.

    # Architecture.
    config.model.norm_place = "pre"  # Pre-LN.
    config.model.relative_positions = "rotary"  # RoPE.
    config.model.gated = True  # GeGLU.
    config.model.attention_bias = None  # On where `local_attention` needs it.

    # Initialisation. docs/results/speedrun.md says what each of these is worth.
    # Embeddings come from co-occurrence counts, and attention begins on the neighbouring tokens.
    config.start.update(mlm.INFORMED_START)

    # Optimiser, with a warmup-stable-decay (WSD) schedule.
    config.optimizer.kind = "auto"  # Muon, or AdamW with `init`.
    config.train.decay = None  # Over the second half, or throughout with `init`.
    return config
