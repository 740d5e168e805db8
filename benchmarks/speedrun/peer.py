"""Pretrains transformers' ModernBERT, tuned, on our packed rows and with no mask between documents.

    python -m benchmarks.speedrun.peer --data=FOLDER --minutes=60

It prints a line of JSON at every tenth of the run, and saves the model.
"""

import argparse
import itertools
import json
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.peer_recipes import IGNORED, Masking, head_of
from benchmarks.speedrun.trial import LENGTH, Trial
from mlm.runtime import process
from mlm.training.experiment import Experiment

# None changes the arithmetic beyond rounding. The last two pay only on a CPU with bfloat16, where
# compiling can cost: try each for a few steps.
TUNINGS = ("allocator", "chosen logits", "torch.compile", "eager attention", "bf16")
MASKING, BETAS, WARMUP = 0.3, (0.9, 0.98), 0.06
COLD_STEPS = 5  # These compile, at a rate of 0 and on nobody's clock.


def make_model(experiment: Experiment, tuning: Collection[str]) -> Any:
    """Of our size, and otherwise as transformers' config has it: dropout, initialisation and windows."""
    arch, special = experiment.start.architecture, experiment.start.tokenizer.special
    config = transformers.ModernBertConfig(
        vocab_size=arch.vocab_size,
        num_hidden_layers=arch.layers,
        hidden_size=arch.width,
        intermediate_size=arch.ffn_width,
        num_attention_heads=arch.heads,
        pad_token_id=special.pad,
        bos_token_id=special.start,
        cls_token_id=special.start,
        eos_token_id=special.end,
        sep_token_id=special.end,
        attn_implementation="eager" if "eager attention" in tuning else "sdpa",
    )
    return transformers.ModernBertForMaskedLM(config)


class Peer:
    def __init__(self, trial: Trial, batch: int, tuning: Collection[str]) -> None:
        torch.manual_seed(0)
        self._tuning = tuning
        self._setup = trial.experiment("mlm_base", **{"masking.rate": MASKING, "train.batch": batch})
        self._masking, self._model = Masking(self._setup, tuning), make_model(self._setup, tuning)
        self._held_out = {name: torch.tensor(x).long() for name, x in trial.held_out().items()}

    def train(self, seconds: float, rate: float) -> Iterator[float]:
        """Yields the seconds spent after each step. The schedule follows them, since speed drifts."""
        weights = list(self._model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.01},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, rate, BETAS, 1e-6, fused=True)
        loss_of = torch.compile(self._loss) if "torch.compile" in self._tuning else self._loss
        spent = 0.0
        for step in itertools.count(-COLD_STEPS):
            if (done := spent / seconds) >= 1:
                return
            for group in optimizer.param_groups:
                group["lr"] = rate * min(done / WARMUP, (1 - done) / (1 - WARMUP))
            began = time.perf_counter()
            rows = self._setup.data.batches[max(step, 0)]
            batch = self._masking.corrupt(torch.tensor(rows["tokens"]).long())
            with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in self._tuning):
                loss = loss_of(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step >= 0:
                spent += time.perf_counter() - began
                yield spent

    @torch.no_grad()
    def held_out_loss(self) -> float:
        self._model.eval()
        rows, total = self._held_out, 0.0
        targets = torch.where(rows["counted"] > 0, rows["targets"], IGNORED)
        for inputs, at, wanted in zip(
            *(x.split(32) for x in (rows["inputs"], rows["at"], targets)), strict=True
        ):
            hidden = self._model.base_model(inputs).last_hidden_state.take_along_dim(at[..., None], dim=1)
            logits = head_of(self._model)(hidden).flatten(0, 1)
            total += functional.cross_entropy(logits, wanted.flatten(), reduction="sum").item()
        self._model.train()
        return total / int(np.count_nonzero(rows["counted"]))

    def save(self, out: Path) -> None:
        self._model.save_pretrained(out)
        self._setup.start.tokenizer.export(out, max_length=LENGTH, token_types=False)

    def _loss(self, *batch: torch.Tensor) -> torch.Tensor:
        return self._masking.predict(self._model, head_of(self._model), *batch)[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    Trial.add_arguments(parser)
    parser.add_argument("--minutes", type=float, required=True, help="compiling and measuring are free")
    parser.add_argument("--rate", type=float, default=1.5e-3)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tuning", nargs="*", choices=TUNINGS, default=TUNINGS[:-2], help="none: as shipped")
    return parser.parse_args()


def main() -> None:
    asked = parse_arguments()
    if "allocator" in asked.tuning:
        process.keep_freed_memory()
    peer = Peer(Trial(asked.data, asked.size), asked.batch, asked.tuning)
    budget, tenths = 60 * asked.minutes, 0
    for step, seconds in enumerate(peer.train(budget, asked.rate), 1):
        if (reached := int(10 * (seconds / budget))) > tenths:
            tenths = reached
            line = {"step": step, "tokens": step * asked.batch * LENGTH, "seconds": seconds}
            print(json.dumps(line | {"loss": peer.held_out_loss()}), flush=True)
    peer.save(asked.workdir / "peer")


if __name__ == "__main__":
    main()
