"""XLM-R (Conneau et al. 2020): RoBERTa on many languages, with the small ones drawn more than their share.

    python main.py --config=configs/multilingual.py --config.data.train=corpus  # corpus/de/..., corpus/sw.txt

The paper's vocabulary is `--config.tokenizer.size=250000`. For mBERT, add `--config.data.alpha=0.7` to
configs/bert.py. docs/reference/recipes.md lists where this departs from them.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "multilingual"

    # Objective: masked LM.
    config.objective = "masked_lm"
    config.masking.rate = 0.15
    config.data.alpha = 0.3  # Exponential smoothing: a language is sampled by its share to this power.

    # Architecture.
    config.tokenizer.kind = "sentencepiece"
    config.model.update(mlm.BERT_BLOCK)  # Post-LN, learned absolute positions, GELU, dropout 0.1.
    config.model.norm_epsilon = 1e-5
    config.model.token_types = 1
    config.model.offset_by_padding = True  # Position ids begin after the padding id, as in fairseq.
    config.start.update(mlm.INFORMED_START)  # `start.random=true` gives the paper's initialisation.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.98
    return config
