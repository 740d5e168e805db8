"""A better retriever for your documents, from those alone. If it does not beat its start, it keeps the start.

    python main.py --config=configs/embed_adapt.py --config.init=MODEL --config.data.train=corpus.jsonl

With the documents' own sentences as queries, it learns to rank as hybrid search does.
See docs/how-to/search.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.load_config(f"embed:{size}")
    config.name = "embed_adapt"
    config.objective = "embed_adapt"

    # The targets are exact vectors, so dropout is only noise. Rare words are learnt in the token table.
    config.model.dropout = config.model.attention_dropout = 0.0
    config.train.layer_decay, config.train.embedding_rate_factor = 1.0, 8.0
    config.train.batch = 48  # Sentences.
    config.train.warmup, config.train.decay = 0.05, 0.5
    return config
