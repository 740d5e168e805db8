"""A better retriever for your documents, from those alone. If it does not beat its start, it keeps the start.

    python main.py --config=configs/embed_adapt.py --config.init=MODEL --config.data.train=corpus.jsonl

The documents' own sentences are the queries, and BM25 mines the negatives: see docs/how-to/search.md.
"""

import mlm


def get_config(size: str = "") -> mlm.Config:
    config = mlm.load_config(f"embed:{size}")
    config.name = "embed_adapt"
    config.objective = "embed_adapt"
    config.train.batch = 8  # Groups of four like passages, each with three queries.
    config.model.attention_dropout = 0.0  # Every crop is new, and on a CPU this dropout is dear.
    return config
