"""The peer in `benchmarks.step`: transformers at our shape, on the same packed rows.

It is spared the mask between documents, as in transformers' own examples, which only makes it faster.
To race another objective, add a `Recipe` to `RECIPES`.
"""

import time
from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np
import torch
import transformers
from torch.nn import functional

from mlm.masking import most_chosen
from mlm.pipeline.packing import FRAME
from mlm.training.setup import Setup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORED = -100


class Recipe(Protocol):
    """An objective as a user of transformers would write it."""

    model: torch.nn.Module

    def corrupt(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Turns [B, L] ids into the arguments of `loss`, on the host."""

    def loss(self, *batch: torch.Tensor) -> torch.Tensor: ...


class MaskedLM:
    """ModernBERT. As shipped, it has logits at every position."""

    def __init__(self, setup: Setup, tuning: Collection[str]) -> None:
        self._setup, self._tuning = setup, tuning
        self._is_text = torch.tensor(setup.start.tokenizer.is_text)
        self.model = transformers.ModernBertForMaskedLM(self._config())

    def _config(self) -> transformers.ModernBertConfig:
        arch, special = self._setup.start.architecture, self._setup.start.tokenizer.special
        return transformers.ModernBertConfig(
            vocab_size=arch.vocab_size,
            hidden_size=arch.width,
            num_hidden_layers=arch.layers,
            num_attention_heads=arch.heads,
            intermediate_size=arch.ffn_width,
            layer_types=["full_attention"] * arch.layers,
            pad_token_id=special.pad,
            **dict.fromkeys(["bos_token_id", "cls_token_id"], special.start),
            **dict.fromkeys(["eos_token_id", "sep_token_id"], special.end),
            attn_implementation="eager" if "eager attention" in self._tuning else "sdpa",
        )

    def corrupt(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tokenizer, maskable = self._setup.start.tokenizer, self._is_text[tokens]
        slots = most_chosen(tokens.shape[1] - FRAME, self._setup.config.masking.rate)
        at = (torch.rand(tokens.shape) + maskable).topk(slots).indices
        originals, action = tokens.gather(1, at), torch.rand(at.shape)
        swaps = torch.where(action < 0.9, torch.randint(tokenizer.size, at.shape), originals)
        inputs = tokens.scatter(1, at, torch.where(action < 0.8, tokenizer.special.mask, swaps))
        return inputs, at, torch.where(maskable.gather(1, at), originals, IGNORED)

    def loss(self, inputs: torch.Tensor, at: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if "chosen logits" not in self._tuning:
            return self.model(inputs, labels=torch.full_like(inputs, IGNORED).scatter(1, at, targets)).loss
        # Fixed shapes, unlike `sparse_prediction`, so that the compiler gets one whole graph.
        hidden = self.model.model(inputs).last_hidden_state.take_along_dim(at[..., None], dim=1)
        logits = self.model.decoder(self.model.head(hidden))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)


RECIPES: dict[str, Callable[[Setup, Collection[str]], Recipe]] = {"masked_lm": MaskedLM}


class Trainer:
    """As shipped it has the defaults of transformers' `Trainer`: float32, fused AdamW and clipping."""

    def __init__(self, setup: Setup, tuning: Collection[str]) -> None:
        torch.manual_seed(0)
        self._setup, self._tuning = setup, tuning
        self._order = np.random.default_rng(0)
        self._recipe = RECIPES[setup.config.objective](setup, tuning)
        self._model = self._recipe.model.to(DEVICE).train()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)
        self._loss = torch.compile(self._recipe.loss) if "torch.compile" in tuning else self._recipe.loss

    def train(self, steps: int) -> tuple[int, float]:
        """Returns the real tokens that were trained on, and the last loss."""
        packed, tokens = self._setup.data.rows, 0
        for _ in range(steps):
            rows = packed.take(self._order.integers(len(packed), size=self._setup.config.train.batch))
            corrupted = self._recipe.corrupt(torch.tensor(rows["tokens"]).long())
            batch = [x.to(DEVICE, non_blocking=True) for x in corrupted]
            with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in self._tuning):
                loss = self._loss(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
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
