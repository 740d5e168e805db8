"""Times a classifier in JAX and as ONNX, beside PyTorch and PyTorch's own ONNX export.

    python -m benchmarks.inference --data=sst2/dev.tsv
    python -m benchmarks.inference --data=sst2/dev.tsv --model=runs/student --peer=TEACHER

Each contender has a process of its own, and they take turns after one pass to warm up. Times run from texts
to labels, so they include the tokenizer. The peers get their batches sorted by length too.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mlm
import mlm.hub.onnx  # It switches ONNX Runtime's telemetry off, for the peers too.
from benchmarks import inference_peer
from benchmarks.step import cpu_name
from mlm.console import log
from mlm.hub.download import is_hub_name, locate
from mlm.runtime import process
from mlm.tasks.classify.data import read_labelled
from mlm.text.readers.examples import Reading

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CONTENDERS = {
    "torch": "PyTorch",
    "torch-onnx": "PyTorch's ONNX, float32",
    "torch-int8": "PyTorch's ONNX, int8",
    "jax": "mlm, JAX",
    "onnx": "mlm, ONNX float32",
    "int8": "mlm, ONNX int8",
}

_classify: Callable[[list[str]], list[str]]  # In a contender's process.


def _prepare(arguments: argparse.Namespace, scratch: Path) -> dict[str, tuple[str, int]]:
    """Each contender's model and its size in bytes. Exports that are in `scratch` already are used again."""
    model, found = mlm.load(arguments.model), {}
    own = scratch / model.loaded.fingerprint
    peer = mlm.load(arguments.peer) if arguments.peer else model
    theirs, source = scratch / peer.loaded.fingerprint, arguments.peer or arguments.model
    if not is_hub_name(source) and not (theirs / "hf").exists():
        peer.export(theirs / "hf")
    directory = locate(source) if is_hub_name(source) else theirs / "hf"
    for kind in arguments.contenders:
        if kind == "torch":
            found[kind] = str(directory), inference_peer.size_of(directory)
        elif kind.startswith("torch"):
            out = theirs / f"{kind}{'-script' * arguments.torchscript}"
            if not out.exists():
                inference_peer.export(directory, out, int8=kind == "torch-int8", script=arguments.torchscript)
            found[kind] = str(out), (out / "model.onnx").stat().st_size
        elif kind == "jax":
            found[kind] = arguments.model, sum(weight.nbytes for weight in model.loaded.weights.values())
        else:
            if not (own / kind).exists():
                model.export(own / kind, format="onnx", int8=kind == "int8")
            found[kind] = str(own / kind), (own / kind / "model.onnx").stat().st_size
    return found


def _start(kind: str, source: str, batch: int) -> None:
    global _classify
    log.setLevel("ERROR")
    process.keep_freed_memory()  # It helps all.
    if kind.startswith("torch"):
        _classify = inference_peer.classifier(Path(source), batch, onnx=kind != "torch")
    else:
        model = mlm.load(source)
        _classify = lambda texts: [choice.label for choice in model.predict(texts)]  # noqa: E731


def _timed(texts: list[str], singles: int) -> tuple[list[str], float, float]:
    """The labels, the mean seconds for a text by itself, and the seconds for all together."""
    began = time.perf_counter()
    for text in texts[:singles]:
        _classify([text])
    between = time.perf_counter()
    labels = _classify(texts)
    return labels, (between - began) / len(texts[:singles]), time.perf_counter() - between


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--data", required=True, help="a file of texts to classify")
    parser.add_argument("--model", default=TEACHER, help="ours: a work directory or a Hugging Face model")
    parser.add_argument("--peer", help="the model that PyTorch runs; by default the same")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--texts", type=int, default=256, help="the first so many are classified together")
    parser.add_argument("--singles", type=int, default=32, help="and so many one at a time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-batch", type=int, default=32)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    parser.add_argument("--exports", type=Path, help="a directory that keeps the exports between runs")
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    examples = read_labelled(arguments.data, Reading(), labelled=False, pair=False)
    texts = [example.texts[0] for example in itertools.islice(examples, arguments.texts)]
    with tempfile.TemporaryDirectory() as scratch:
        with _pool() as pool:
            models = pool.submit(_prepare, arguments, arguments.exports or Path(scratch)).result()
        pools = {kind: _pool() for kind in models}
        for job in [pools[k].submit(_start, k, models[k][0], arguments.peer_batch) for k in models]:
            job.result()
        passes = {kind: [] for kind in models}
        for _, (kind, pool) in itertools.product(range(1 + arguments.rounds), pools.items()):
            passes[kind].append(pool.submit(_timed, texts, arguments.singles).result())
        for pool in pools.values():
            pool.shutdown()

    metrics = {
        kind: (models[kind][1], *(statistics.median(each[n] for each in runs[1:]) for n in (1, 2)))
        for kind, runs in passes.items()
    }
    first = next(iter(models))
    print(f"CPU: {cpu_name()}\n{len(texts):,} texts; ratios and labels are against {CONTENDERS[first]}.\n")
    print("| Contender | File | Smaller | One text | Faster | Texts/s in batches | Faster | Same label |")
    print("|---|---|---|---|---|---|---|---|")
    for kind, (size, one, together) in metrics.items():
        ratios = [f"{ratio:.2f}x" for ratio in np.divide(metrics[first], metrics[kind])]
        same = np.mean(np.char.lower(passes[kind][0][0]) == np.char.lower(passes[first][0][0]))
        print(
            f"| {CONTENDERS[kind]} | {size / 1e6:,.1f} MB | {ratios[0]} | {one * 1e3:.2f} ms | {ratios[1]} "
            f"| {len(texts) / together:,.0f} | {ratios[2]} | {same:.1%} |"
        )


if __name__ == "__main__":
    main()
