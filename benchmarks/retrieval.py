"""nDCG@10 on a BEIR folder: `eval` beside sentence-transformers' own model and evaluator.

    python -m benchmarks.retrieval --data=scifact --model=intfloat/e5-small-v2 \\
        --prefixes 'query: ' 'passage: '

Documents are cut to the model's length.
"""

import argparse

import mlm
from mlm.hub.download import locate
from mlm.runtime import process
from mlm.tasks.embed.retrieval import read_collection


def ours(model: str, data: str, prefixes: list[str]) -> float:
    return mlm.load(model).evaluate(data, prefix=prefixes[0], document_prefix=prefixes[1])["ndcg_at_10"]


def peer(model: str, data: str, prefixes: list[str]) -> float:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    test = read_collection(data, "test", "utf-8")
    evaluator = InformationRetrievalEvaluator(
        {each.id: each.text for each in test.queries},
        {each.id: each.text for each in test.documents},
        {query: {name for name in grades if grades[name] > 0} for query, grades in test.relevance.items()},
        query_prompt=prefixes[0],
        corpus_prompt=prefixes[1],
        batch_size=4,  # More would leave a CPU's cache.
    )
    return evaluator(SentenceTransformer(str(locate(model))))["cosine_ndcg@10"]


def main() -> None:
    contenders = {"mlm": ours, "sentence-transformers": peer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prefixes", nargs=2, default=["", ""], metavar=("QUERY", "DOCUMENT"))
    parser.add_argument("--only", nargs="+", choices=contenders, default=list(contenders))
    asked = parser.parse_args()
    process.keep_freed_memory()
    for name in asked.only:
        print(
            f"| {name} | {100 * contenders[name](asked.model, asked.data, asked.prefixes):.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
