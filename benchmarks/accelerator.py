"""Checks the kernels and precisions on this machine's accelerator, then times training beside PyTorch.

    python benchmarks/accelerator.py

It writes its own text, and needs no network. The status is 1 if a check fails. On a CPU, add --size=tiny.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import statistics
import string
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # A script sees only its own directory.

import mlm
from benchmarks import accelerator_checks
from benchmarks.step import Contender, race
from mlm.config.sizes import SIZES
from mlm.runtime.choices import has_bfloat16

PEER_TUNING = ("chosen logits", "bf16", "torch.compile")  # Fused attention is its default.
TARGETS = "On an H100, the targets for `base` are a utilisation of 45% and 1.2 times PyTorch's speed."
_BYTES_PER_TOKEN = 800_000  # Leaves room for either side's activations at `base`.
_DOCUMENT_WORDS = 20_000  # Far longer than a row, so that our kernel saves nothing by skipping documents.


class Devices(NamedTuple):
    platform: str
    kind: str
    number: int
    has_bfloat16: bool
    memory: int | None


def find_devices() -> Devices:
    device = jax.devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return Devices(device.platform, device.device_kind, jax.device_count(), has_bfloat16(device), memory)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs it in a process of its own, since a process never gives an accelerator back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def write_text(path: Path, vocabulary: int) -> None:
    """Made-up words, enough to fill `vocabulary`, with frequencies that follow Zipf's law."""
    random, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    words = ["".join(random.choice(letters, random.integers(3, 9))) for _ in range(vocabulary)]
    chances = 1 / np.arange(1, vocabulary + 1)
    shape = 64 * vocabulary // _DOCUMENT_WORDS, _DOCUMENT_WORDS
    documents = random.choice(words, shape, p=chances / chances.sum())
    path.write_text("".join(f"{' '.join(document)}\n" for document in documents))


def config_of(size: str, text: Path, length: int, rows: int) -> mlm.Config:
    config = mlm.load_config(f"mlm_base:{size}")
    config.data.train, config.data.length, config.train.batch = str(text), length, rows
    config.tokenizer.kind, config.tokenizer.size = "bpe", SIZES[size].vocabulary
    return config


def peer_obstacle(devices: Devices) -> str:
    """Why PyTorch cannot be timed on equal terms, or nothing."""
    if devices.platform == "tpu" or devices.number > 1:
        return "it is set up for one GPU"
    if not devices.has_bfloat16:
        return "this device has no bfloat16"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return "torch and transformers are not both installed"
    import torch

    return (
        "this build of it has no CUDA" if devices.platform == "gpu" and not torch.cuda.is_available() else ""
    )


def compare(config: mlm.Config, with_peer: bool, rounds: int, seconds: float) -> str:
    """A row of the table. Each side has the device, and all of its memory, to itself."""
    race([ours := Contender(config, None, seconds)], rounds)
    speed, (flops, peak) = statistics.median(ours.speeds), ours.ask("flops_and_peak")
    cells = [f"{config.train.batch} x {config.data.length}", ours.ask("arithmetic")]
    cells += [f"{speed:,.0f}", f"{speed * flops / peak:.1%}"]
    ours.close()
    if with_peer:
        race([peer := Contender(config, PEER_TUNING, seconds)], rounds)
        peer.close()
        theirs = statistics.median(peer.speeds)
        cells += [f"{theirs:,.0f}", f"{theirs * flops / peak:.1%}", f"{speed / theirs:.2f}"]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 1_024])
    parser.add_argument("--tokens", type=int, help="in a step, on each device; by default as memory allows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="the length of a round")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

    devices, passed = apart(find_devices), True
    print(f"JAX {jax.__version__} on {devices.number} x {devices.kind}.\n", flush=True)
    fitting = 2 ** int(math.log2(devices.memory / _BYTES_PER_TOKEN)) if devices.memory else 1_024
    with tempfile.TemporaryDirectory(prefix="mlm-benchmark-") as scratch:
        os.environ["MLM_CACHE"] = scratch
        write_text(text := Path(scratch, "text.txt"), SIZES[arguments.size].vocabulary)
        if arguments.only != "speed":
            passed = apart(accelerator_checks.run, config_of("tiny", text, 256, 4 * devices.number))
        if arguments.only != "checks":
            columns = ["Rows x length", "mlm", "Tokens/s", "Utilisation"]
            if obstacle := peer_obstacle(devices):
                print(f"\nPyTorch is left out: {obstacle}.")
            else:
                columns += ["PyTorch's tokens/s", "Its utilisation", "mlm's speed over it"]
            print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
            for length in arguments.lengths:
                rows = max(1, (arguments.tokens or fitting) // length) * devices.number
                config = config_of(arguments.size, text, length, rows)
                print(compare(config, not obstacle, arguments.rounds, arguments.seconds), flush=True)
            print(f"\n{TARGETS}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
