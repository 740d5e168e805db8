"""BERT (Devlin et al. 2019): masked tokens and next-sentence prediction on the post-norm block.

The paper's first phase at base size is `--config.data.length=128 --config.train.batch=256
--config.train.steps=9e5`. docs/reference/recipes.md lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "bert"
    config.tokenizer.kind = "wordpiece"

    config.masking.rate = 0.15
    config.loss.next_sentence = 1.0

    config.model.update(mlm.BERT_BLOCK)
    config.model.token_types = 2

    config.optimizer.beta2 = 0.999
    return config
