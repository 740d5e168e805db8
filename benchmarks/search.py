"""Indexing: what ten more documents cost beside the whole, and the memory at ten times the corpus.

    python -m benchmarks.search --data=scifact

Each size has a process of its own. Times are without loading the model and compiling.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import mlm
from mlm.console import log
from mlm.runtime import process
from mlm.tasks.embed.retrieval import read_documents
from mlm.text.readers.examples import Reading

ADDED = 10


def write_corpus(file: Path, source: str, count: int) -> None:
    """The source's documents over and over, each marked so that no two are alike."""
    texts = itertools.cycle(each.text for each in read_documents(source, Reading()))
    with file.open("w", encoding="utf-8") as out:
        out.writelines(json.dumps({"text": f"{n} {next(texts)}"}) + "\n" for n in range(count))


def measure(name: str, source: str, count: int, folder: Path) -> tuple[float, float, float]:
    """The seconds to build and to add, and the most MB held beside the pages of mapped files."""
    log.setLevel("ERROR")
    process.keep_freed_memory()
    model, corpus, peak, times = mlm.load(name), folder / "corpus.jsonl", 0, []

    def watch() -> None:
        nonlocal peak
        while True:
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    for documents, index in ((100, "warm-up"), (count, "index"), (count + ADDED, "index")):
        write_corpus(corpus, source, documents)
        began = time.perf_counter()
        model.index(corpus, folder / index)
        times.append(time.perf_counter() - began)
    return times[1], times[2], peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--documents", type=int, nargs="+", default=[5_000, 50_000])
    asked = parser.parse_args()
    print(f"| Documents | Building | Adding {ADDED} | Share | Memory |")
    for count in asked.documents:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with pool, tempfile.TemporaryDirectory() as folder:
            build, add, peak = pool.submit(measure, asked.model, asked.data, count, Path(folder)).result()
        print(
            f"| {count:,} | {build:.1f} s | {add:.2f} s | 1/{build / add:.0f} | {peak:,.0f} MB |", flush=True
        )


if __name__ == "__main__":
    main()
