"""BERT (Devlin et al. 2019): masked tokens and next-sentence prediction on the post-norm block.

The paper's first phase at base size is `--config.data.length=128 --config.train.batch=256
--config.train.steps=9e5`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "bert"

    # Objective: masked LM (MLM) and next-sentence prediction (NSP).
    config.objective = "masked_lm"
    config.masking.rate = 0.15
    config.masking.mask_share = 0.8
    config.masking.random_share = 0.1  # The last tenth is kept as it is, and still predicted.
    config.loss.next_sentence = 1.0

    # Architecture.
    config.tokenizer.kind = "wordpiece"
    config.model.update(mlm.BERT_BLOCK)  # Post-LN, learned absolute positions, GELU, dropout 0.1.
    config.model.token_types = 2  # Segment embeddings.
    config.start.update(mlm.INFORMED_START)  # `start.random=true` gives the paper's initialisation.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.999
    config.optimizer.weight_decay = 0.01
    return config
