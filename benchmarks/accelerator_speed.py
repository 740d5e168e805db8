"""The race of `benchmarks/accelerator.py`: the whole training step beside PyTorch's, on the same device."""

import importlib.util
import statistics
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mlm
from benchmarks.jobs import Results
from benchmarks.step import Contender, race, ratio
from mlm.config.sizes import SIZES
from mlm.runtime.choices import has_bfloat16
from mlm.runtime.devices import check_accelerator
from mlm.runtime.mesh import Mesh

_BYTES_PER_TOKEN = 1_600_000  # Leaves room for the activations of both sides at `base`.
_DOCUMENT_WORDS = 20_000  # Far longer than a row, so that our kernel saves nothing by skipping documents.


class Devices(NamedTuple):
    platform: str
    kind: str
    number: int
    has_bfloat16: bool
    memory: int | None

    @property
    def fitting_tokens(self) -> int:
        """For a step on one of them: a power of two."""
        return 1 << (self.memory // _BYTES_PER_TOKEN).bit_length() - 1 if self.memory else 1_024


def find_devices() -> Devices:
    check_accelerator()
    device = jax.devices()[0]
    return Devices(
        device.platform, device.device_kind, jax.device_count(), has_bfloat16(device), Mesh().memory_limit
    )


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
    if devices.platform == "gpu" and not devices.has_bfloat16:
        return "this GPU has no bfloat16"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return "torch and transformers are not both installed"
    if devices.platform == "gpu":
        import torch

        return "" if torch.cuda.is_available() else "this build of it has no CUDA"
    return ""


def run(results: Results, config: mlm.Config, devices: Devices, rounds: int, seconds: float) -> None:
    """The two sides compile at the same time, and then take turns."""
    tuning = ["chosen logits", "torch.compile"] + ["bf16"] * devices.has_bfloat16  # SDPA is its default.
    shape, obstacle = f"{config.train.batch} x {config.data.length}", peer_obstacle(devices)
    with ThreadPoolExecutor(1) as pool:
        starting = None if obstacle else pool.submit(Contender, config, tuning, seconds)
        contenders = [ours := Contender(config, None, seconds)]
        with results.trying(f"PyTorch at {shape}"):
            contenders += [starting.result()] if starting else []
    for contender in contenders:  # Its first step was timed while the other may have been compiling.
        contender.set_turn(seconds)
    race(contenders, rounds)
    flops, peak = ours.ask("flops_and_peak")
    for contender in contenders:
        speed, how = statistics.median(contender.speeds), ours.ask("arithmetic")
        name = f"mlm, {how}" if contender is ours else contender.name
        results.add(
            f"speed at {shape}: {name}", f"{speed:,.0f} tokens/s, {speed * flops / peak:.1%} of the peak"
        )
    if obstacle:
        results.add(f"speed at {shape}: PyTorch", f"left out, since {obstacle}")
    for peer in contenders[1:]:
        results.add(f"speed at {shape}: mlm over PyTorch", f"{ratio(ours, peer):.2f} times")
    for contender in contenders:
        contender.close()
