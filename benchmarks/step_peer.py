"""The peer in `benchmarks.step`: transformers at our shape, on the same packed rows.

It is spared the mask between documents, as in transformers' own examples, which only makes it faster.
To race another objective, add a `Recipe` to `RECIPES`.
"""

import ctypes
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
import torch._inductor.config
import transformers

from benchmarks import peer_recipes
from mlm.training.experiment import Experiment

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Recipe(Protocol):
    """An objective as a user of transformers would write it."""

    model: torch.nn.Module

    def corrupt(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Turns [B, L] ids into the arguments of `loss`, on the host."""

    def loss(self, *batch: torch.Tensor) -> torch.Tensor: ...


RECIPES: dict[str, Callable[[Experiment, Collection[str]], Recipe]] = {
    "masked_lm": peer_recipes.MaskedLM,
    "replaced_tokens": peer_recipes.Electra,
    "span_corruption": peer_recipes.T5,
}


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Some builds fail to link Inductor's kernels to their vector maths, and silently do without SIMD."""
    for library in Path(torch.__file__).parent.glob("lib/libtorch_cpu.so"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        torch._inductor.config.cpp.vec_isa_ok = True
    return torch.compile(function)


class Trainer:
    """As shipped: float32, and the config's optimiser and clipping. The tuning `AdamW` swaps that."""

    def __init__(self, experiment: Experiment, tuning: Collection[str]) -> None:
        torch.manual_seed(0)
        self._setup, self._tuning = experiment, tuning
        self._order = np.random.default_rng(0)
        self._recipe = RECIPES[experiment.config.objective](experiment, tuning)
        self._model = self._recipe.model.to(DEVICE).train()
        self._optimizer: torch.optim.Optimizer
        if experiment.config.optimizer.kind == "adafactor" and "AdamW" not in tuning:
            self._optimizer = torch.optim.Adafactor(self._model.parameters(), 1e-4, foreach=True)
        else:
            self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)
        self._loss = compiled(self._recipe.loss) if "torch.compile" in tuning else self._recipe.loss

    def train(self, steps: int) -> tuple[int, float]:
        """Returns the real tokens that were trained on, and the last loss."""
        packed, tokens = self._setup.data.rows, 0
        for _ in range(steps):
            rows = packed.take(self._order.integers(len(packed), size=self._setup.config.train.batch))
            corrupted = self._recipe.corrupt(torch.tensor(rows["tokens"]).long())
            # Only a copy from pinned memory lets the host run ahead of the GPU.
            batch = [
                (x.pin_memory() if DEVICE == "cuda" else x).to(DEVICE, non_blocking=True) for x in corrupted
            ]
            with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in self._tuning):
                loss = self._loss(*batch)
            loss.backward()
            if clip := self._setup.config.optimizer.clip:
                torch.nn.utils.clip_grad_norm_(self._model.parameters(), clip)
            self._optimizer.step()
            self._optimizer.zero_grad()
            tokens += int(np.count_nonzero(rows["segments"]))
        return tokens, loss.item()

    def matmul_peak(self, dtype: str = "float32") -> float:
        size = 768 if DEVICE == "cpu" else 8_192
        matrix, best = torch.randn(size, size).to(DEVICE, getattr(torch, dtype)), 0.0
        for _ in range(4):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - began))
        return best

    def describe(self) -> str:
        weights = sum(weight.numel() for weight in self._model.parameters())
        versions = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
        return f"{versions} on {DEVICE}, {weights / 1e6:,.1f}M weights."
