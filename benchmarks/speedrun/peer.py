"""Pretrains transformers' ModernBERT, tuned, on our packed rows and with no mask between documents.

    python -m benchmarks.speedrun.peer --data=FOLDER --minutes=60

It prints a line of JSON at every tenth of the run, and saves the model.
"""

import argparse
import itertools
import json
import math
import statistics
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

# None changes the arithmetic beyond rounding. The last two pay only on a CPU with bfloat16.
TUNINGS = ("allocator", "chosen logits", "torch.compile", "eager attention", "bf16")
MASKING, BETAS, WARMUP = 0.3, (0.9, 0.98), 0.06
COLD_STEPS, TIMED_STEPS = 5, 30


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

    def seconds_per_step(self) -> float:
        """At a rate of 0, so the weights stay as they are."""
        return statistics.median(
            itertools.islice(self.train(COLD_STEPS + TIMED_STEPS, 0.0), COLD_STEPS, None)
        )

    def train(self, steps: int, rate: float) -> Iterator[float]:
        """Yields the seconds that each step took, the first one's compilation included."""
        weights = list(self._model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.01},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, rate, BETAS, 1e-6, fused=True)
        # Counted from 1, so that neither the first step nor the last is wasted at a rate of 0.
        rising = max(1, round(WARMUP * steps))
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / rising, (steps - step) / max(1, steps - rising))
        )
        loss_of = torch.compile(self._loss) if "torch.compile" in self._tuning else self._loss
        for step in range(steps):
            began = time.perf_counter()
            batch = self._masking.corrupt(torch.tensor(self._setup.data.batches[step]["tokens"]).long())
            with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in self._tuning):
                loss = loss_of(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield time.perf_counter() - began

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
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--minutes", type=float, help="of steps; compiling and measuring are free")
    budget.add_argument("--steps", type=int)
    parser.add_argument("--rate", type=float, default=1.5e-3)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tuning", nargs="*", choices=TUNINGS, default=TUNINGS[:-2], help="none: as shipped")
    return parser.parse_args()


def main() -> None:
    asked = parse_arguments()
    if "allocator" in asked.tuning:
        process.keep_freed_memory()
    peer = Peer(Trial(asked.data, asked.size), asked.batch, asked.tuning)
    steps = asked.steps or math.ceil(60 * asked.minutes / peer.seconds_per_step())
    times = []
    for step, seconds in enumerate(peer.train(steps, asked.rate), 1):
        times.append(seconds)
        if step == steps or step % max(steps // 10, COLD_STEPS + TIMED_STEPS) == 0:
            line = {"step": step, "tokens": step * asked.batch * LENGTH, "loss": peer.held_out_loss()}
            print(json.dumps(line | {"seconds": step * statistics.median(times)}), flush=True)
    peer.save(asked.workdir / "peer")


if __name__ == "__main__":
    main()
