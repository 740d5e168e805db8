"""SpanBERT (Joshi et al. 2020): spans of whole words, predicted in place and from their two boundaries.

The paper's base run is `--config.train.batch=256 --config.train.steps=2.4e6`. docs/reference/recipes.md
lists where this departs from it.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.default_config(size)
    config.name = "spanbert"

    # Objective: span masking and the span boundary objective (SBO).
    config.objective = "masked_lm"
    config.masking.rate = 0.15
    config.masking.unit = "span"
    config.masking.span_stop = 0.2  # Span lengths, in words, are geometric with this p.
    config.masking.longest_span = 10
    config.masking.random_by_frequency = True  # Random tokens follow the unigram distribution.
    config.loss.span_boundary = 1.0

    # Architecture.
    config.tokenizer.kind = "wordpiece"
    config.model.update(mlm.BERT_BLOCK)  # Post-LN, learned absolute positions, GELU, dropout 0.1.
    config.model.token_types = 2
    config.start.update(mlm.INFORMED_START)  # `start.random=true` gives the paper's initialisation.

    # Optimiser: AdamW, with warm-up and a linear decay.
    config.optimizer.beta2 = 0.999
    config.optimizer.epsilon = 1e-8
    return config
