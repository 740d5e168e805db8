"""The two recipes in transformers, on our packed rows and with no mask between documents.

    python -m benchmarks.speedrun.peers bert --text=text --steps=2120 --rate=1e-3 --every=212

It prints a line for `curves.jsonl`, and saves the model.
"""

import argparse
import dataclasses
import json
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

# None changes the arithmetic beyond rounding. Compiling takes about a minute to pay for itself.
TUNINGS = ("allocator", "bf16", "chosen logits", "eager attention", "torch.compile")


@dataclasses.dataclass(frozen=True)
class Recipe:
    masking: float
    beta2: float
    warmup: float


# BERT's warm-up and batch of 32 are the defaults of its run_pretraining.py.
RECIPES = {"bert": Recipe(0.15, 0.999, 0.1), "modernbert": Recipe(0.3, 0.98, 0.06)}


def make_model(name: str, experiment: Experiment, tuning: Collection[str]) -> Any:
    """Of our size, and otherwise as transformers' config has it: dropout, initialisation and windows."""
    arch, special = experiment.start.architecture, experiment.start.tokenizer.special
    shape = {
        "vocab_size": arch.vocab_size,
        "num_hidden_layers": arch.layers,
        "hidden_size": arch.width,
        "num_attention_heads": arch.heads,
        "pad_token_id": special.pad,
    } | ({"attn_implementation": "eager"} if "eager attention" in tuning else {})
    if name == "bert":
        return transformers.BertForMaskedLM(
            transformers.BertConfig(**shape, intermediate_size=4 * arch.width)
        )
    ends = {f"{role}_token_id": special.start for role in ("bos", "cls")}
    ends |= {f"{role}_token_id": special.end for role in ("eos", "sep")}
    config = transformers.ModernBertConfig(**shape, **ends, intermediate_size=arch.ffn_width)
    return transformers.ModernBertForMaskedLM(config)


class Peer:
    def __init__(self, name: str, trial: Trial, batch: int, seed: int, tuning: Collection[str]) -> None:
        torch.manual_seed(seed)
        self._recipe, self._tuning = RECIPES[name], tuning
        settings = {"masking.rate": self._recipe.masking, "train.batch": batch, "seed": seed}
        self._setup = trial.experiment(**settings)
        self._masking, self._model = Masking(self._setup, tuning), make_model(name, self._setup, tuning)
        self._held_out = {name: torch.tensor(x).long() for name, x in trial.held_out().items()}

    def train(self, steps: int, rate: float) -> Iterator[float]:
        """Yields the seconds that each step took, the first one's compilation included."""
        weights = list(self._model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.01},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, rate, (0.9, self._recipe.beta2), 1e-6, fused=True)
        # Counted from 1, so that neither the first step nor the last is wasted at a rate of 0.
        rising = max(1, round(self._recipe.warmup * steps))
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
        is_bert = self._model.config.model_type == "bert"
        self._setup.start.tokenizer.export(out, max_length=LENGTH, token_types=is_bert)

    def _loss(self, *batch: torch.Tensor) -> torch.Tensor:
        return self._masking.predict(self._model, head_of(self._model), *batch)[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=RECIPES)
    Trial.add_arguments(parser)
    parser.add_argument("--steps", type=int, required=True, help="the schedule ends with them")
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, help="steps between measurements; by default there is one")
    parser.add_argument("--stop_at", type=float, default=0.0, help="stop at this held-out loss")
    parser.add_argument("--tuning", nargs="*", choices=TUNINGS, default=TUNINGS[:-1], help="none: as shipped")
    return parser.parse_args()


def main() -> None:
    asked = parse_arguments()
    if "allocator" in asked.tuning:
        process.keep_freed_memory()
    peer = Peer(asked.peer, Trial.of(asked), asked.batch, asked.seed, asked.tuning)
    times, curve, measuring = [], [], 0.0
    for step, seconds in enumerate(peer.train(asked.steps, asked.rate), 1):
        times.append(seconds)
        if step == asked.steps or step % (asked.every or asked.steps) == 0:
            began = time.perf_counter()
            curve.append((step, round(peer.held_out_loss(), 4)))
            measuring = time.perf_counter() - began
            if curve[-1][1] <= asked.stop_at:
                break
    run = {name: getattr(asked, name) for name in ("peer", "size", "steps", "batch", "rate", "seed")}
    peer.save(asked.workdir / "-".join(map(str, run.values())))
    speed = {"seconds": sum(times) + measuring, "seconds_per_step": statistics.median(times)}
    print(json.dumps(run | {"curve": curve} | speed))


if __name__ == "__main__":
    main()
