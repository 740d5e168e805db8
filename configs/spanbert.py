"""SpanBERT (Joshi et al. 2020): spans of whole words, predicted in place and from their two boundaries.

The paper's base run is `--config.train.batch=256 --config.train.steps=2.4e6`. docs/reference/recipes.md
lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "spanbert"
    config.tokenizer.kind = "wordpiece"

    config.masking.unit = "span"
    config.masking.rate = 0.15
    config.masking.span_stop = 0.2
    config.masking.longest_span = 10
    config.masking.random_by_frequency = True
    config.loss.span_boundary = 1.0

    config.model.update(mlm.BERT_BLOCK)
    config.model.token_types = 2

    config.optimizer.beta2 = 0.999
    config.optimizer.epsilon = 1e-8
    return config
