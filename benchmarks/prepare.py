"""Times `prepare` beside each tokenizer library's own batch call, and compares its memory on more text.

    python -m benchmarks.prepare --data=CORPUS

Our time runs from the files to a finished store. The library gets the documents ready in memory, its
results are thrown away, and it is credited with the fastest of several batch sizes.
"""

import base64
import concurrent.futures
import functools
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sentencepiece
import tokenizers
from absl import app, flags

from mlm.console import log
from mlm.text.corpus import Corpus
from mlm.text.store.prepare import prepare
from mlm.text.tokenizers import KINDS, TokenizerSettings, load_tokenizer, train_tokenizer
from mlm.text.tokenizers.pipeline import SAVED_FILE

DATA = flags.DEFINE_string("data", None, "A corpus that fits in memory.", required=True)
KIND = flags.DEFINE_multi_enum("kind", KINDS, KINDS, "The tokenizers to try.")
SIZE = flags.DEFINE_integer("size", 30_000, "Pieces in each vocabulary.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds, of which the median counts; 0 for none.")
COPIES = flags.DEFINE_integer("copies", 10, "How many times the corpus to compare memory on; 0 for none.")

PEER_BATCH_CHARACTERS = (2_000_000, 16_000_000)


def library_call(tokenizer_directory: Path) -> Callable[[list[str]], object]:
    """The library's fastest way to encode a batch, on all cores, with none of our code in between."""
    saved = json.loads((tokenizer_directory / SAVED_FILE).read_bytes())
    if "sentencepiece_model" in saved:
        model = base64.b64decode(saved["sentencepiece_model"])
        return sentencepiece.SentencePieceProcessor(model_proto=model).encode_as_numpy
    engine = tokenizers.Tokenizer.from_str(json.dumps(saved["spec"]))
    return functools.partial(engine.encode_batch_fast, add_special_tokens=False)


def time_library(encode: Callable[[list[str]], object], documents: list[str], batch: int) -> float:
    started = time.perf_counter()
    for start in range(0, len(documents), batch):
        encode(documents[start : start + batch])
    return time.perf_counter() - started


def time_prepare(source: str, tokenizer_directory: Path) -> float:
    log.setLevel("ERROR")
    tokenizer = load_tokenizer(tokenizer_directory)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLM_CACHE"] = cache
        started = time.perf_counter()
        prepare(Corpus.find(source), tokenizer)
        return time.perf_counter() - started


def compare_speed(corpus: Corpus, tokenizer_directory: Path) -> str:
    documents, encode = list(corpus.documents()), library_call(tokenizer_directory)
    characters = sum(map(len, documents))
    batches = {max(1, size * len(documents) // characters) for size in PEER_BATCH_CHARACTERS}
    our_times, their_times = [], {batch: [] for batch in batches}
    for _ in range(ROUNDS.value):  # Taking turns spreads the machine's moods over both.
        our_times.append(time_prepare(corpus.source, tokenizer_directory))
        for batch, times in their_times.items():
            times.append(time_library(encode, documents, batch))
    ours, theirs = statistics.median(our_times), min(map(statistics.median, their_times.values()))
    return (
        f"prepare {characters / ours / 1e6:.1f}, the library {characters / theirs / 1e6:.1f} "
        f"million characters a second ({theirs / ours:.0%})"
    )


def peak_mebibytes(source: str, tokenizer_directory: Path) -> float:
    time_prepare(source, tokenizer_directory)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def compare_memory(corpus: Corpus, tokenizer_directory: Path, pool: concurrent.futures.Executor) -> str:
    with tempfile.TemporaryDirectory() as larger:
        for index, path in enumerate(corpus.files * COPIES.value):
            shutil.copyfile(path, Path(larger, f"{index:06}-{path.name}"))
        small, large = (
            pool.submit(peak_mebibytes, source, tokenizer_directory).result()
            for source in (corpus.source, f"{larger}/*")
        )
    return f"peak memory {small:.0f} MiB; on {COPIES.value} copies {large:.0f} MiB ({large / small - 1:+.0%})"


def main(_: list[str]) -> None:
    corpus = Corpus.find(DATA.value)
    print(f"{len(corpus.files)} files, {SIZE.value:,} pieces, {os.cpu_count()} cores")
    # A fork server's children start small, where a spawned process inherits this one's peak memory.
    context = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for kind in KIND.value:
            with tempfile.TemporaryDirectory() as directory:
                settings = TokenizerSettings(kind=kind, size=SIZE.value)
                train_tokenizer(corpus.documents(), settings).save(Path(directory))
                if ROUNDS.value:
                    print(f"{kind}: {compare_speed(corpus, Path(directory))}", flush=True)
                if COPIES.value:
                    print(f"{kind}: {compare_memory(corpus, Path(directory), pool)}", flush=True)


if __name__ == "__main__":
    app.run(main)
