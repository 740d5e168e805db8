"""Times embedding a corpus beside sentence-transformers, in float32, in bfloat16 and as an int8 ONNX export.

    python -m benchmarks.embed --data=scifact

Each contender has a process of its own, and they take turns. A pass runs from texts in memory to vectors
in memory. The first is given apart, since ours includes compilation, from an empty cache.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.step import cpu_name
from mlm.console import log
from mlm.hub.download import locate
from mlm.runtime import process
from mlm.tasks.embed.retrieval import read_documents
from mlm.text.readers.examples import Reading

OURS, PEER = "mlm", "sentence-transformers"
PRECISIONS = ("float32", "bfloat16", "int8")

_embed: Callable[[list[str]], np.ndarray]  # In a contender's process.


def _start(library: str, precision: str, directory: str, batch: int, attention: str) -> None:
    global _embed
    log.setLevel("ERROR")
    process.keep_freed_memory()  # It helps both.
    if library == OURS:
        import mlm

        if precision == "int8":
            with tempfile.TemporaryDirectory() as out:
                mlm.load(directory).export(out, format="onnx", int8=True, task="embed")
                _embed = mlm.load(out).embed
        else:
            _embed = mlm.load(directory, precision=precision).embed
    else:
        from sentence_transformers import SentenceTransformer

        options = {"dtype": precision, "attn_implementation": attention}
        model = SentenceTransformer(directory, model_kwargs=options, local_files_only=True)
        _embed = lambda texts: model.encode(texts, batch_size=batch)  # noqa: E731


def _timed(texts: list[str]) -> tuple[np.ndarray, float]:
    began = time.perf_counter()
    return np.asarray(_embed(texts), np.float32), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embed", description=__doc__)
    parser.add_argument("--data", required=True, help="a BEIR folder, or any file of documents")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--documents", type=int, help="only the first so many")
    parser.add_argument("--rounds", type=int, default=2, help="passes after the first")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--peer-batch", type=int, default=32, help="by default as it ships")
    parser.add_argument("--peer-attention", choices=("sdpa", "eager"), default="sdpa", help="likewise")
    arguments = parser.parse_args()
    documents = itertools.islice(read_documents(arguments.data, Reading()), arguments.documents)
    texts, directory = [document.text for document in documents], str(locate(arguments.model))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    pools = {}
    for precision, library in itertools.product(arguments.precisions, (PEER, OURS)):
        if (library, precision) == (PEER, "int8"):
            continue
        pool = pools[library, precision] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(
            _start, library, precision, directory, arguments.peer_batch, arguments.peer_attention
        ).result()
    vectors, seconds = {}, {contender: [] for contender in pools}
    for _ in range(1 + arguments.rounds):
        for contender, pool in pools.items():
            vectors[contender], took = pool.submit(_timed, texts).result()
            seconds[contender].append(took)
            log.info(f"{', '.join(contender)}: {took:.1f} s")

    reference = next(iter(pools))
    print(f"CPU: {cpu_name()}\n{len(texts):,} documents; differences are from {', '.join(reference)}.\n")
    print("| Library | Precision | First pass | Later passes | Documents/s | Largest difference |")
    print("|---|---|---|---|---|---|")
    for contender, (first, *later) in seconds.items():
        usual, gap = statistics.median(later or [first]), abs(vectors[contender] - vectors[reference]).max()
        print(
            f"| {' | '.join(contender)} | {first:.1f} s | {f'{usual:.1f} s' if later else ''} "
            f"| {len(texts) / usual:,.1f} | {gap:.1e} |"
        )
        pools[contender].shutdown()


if __name__ == "__main__":
    main()
