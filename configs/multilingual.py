"""XLM-R (Conneau et al. 2020): RoBERTa on many languages, with the small ones drawn more than their share.

    python main.py --config=configs/multilingual.py --config.data.train=corpus  # corpus/de/..., corpus/sw.txt

The paper's vocabulary is `--config.tokenizer.size=250000`. For mBERT, add `--config.data.alpha=0.7` to
configs/bert.py. docs/reference/recipes.md lists where this departs from them.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "multilingual"
    config.tokenizer.kind = "sentencepiece"

    config.data.alpha = 0.3
    config.masking.rate = 0.15

    config.model.update(mlm.BERT_BLOCK)
    config.model.norm_epsilon = 1e-5
    config.model.token_types = 1
    config.model.offset_by_padding = True

    config.optimizer.beta2 = 0.98
    return config
