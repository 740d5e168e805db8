"""Times `mlm_fast` and transformers' ModernBERT to a held-out loss, in turns and with cold compilers.

    python -m benchmarks.speedrun --text=text --steps=9 --peer_steps=360 --peer_rate=1.5e-3

The target is the 2019 recipe's best in `curves.jsonl`, unless `--target` names another.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speedrun.trial import LENGTH, Trial

CURVES = Path(__file__).with_name("curves.jsonl")
MASKED_ALONE = {"loss.duplicates": 0, "data.sentences": 0, "masking.final_rate": 0.4}
ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    loss: float
    seconds: float  # From the start of the process to the held-out loss; for mlm, to its very end.
    tokens_per_s: float


def classic_target(size: str) -> float:
    runs = map(json.loads, CURVES.read_text().splitlines())
    if not (losses := [run["curve"][-1][1] for run in runs if (run["peer"], run["size"]) == ("bert", size)]):
        raise SystemExit(f"{CURVES} has no run of BERT at --size={size}; add some, or name a --target.")
    return min(losses)


def python(*arguments: str, **environment: str) -> tuple[str, float]:
    """What it printed, and the seconds that it took."""
    began = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout, time.perf_counter() - began


def run_ours(trial: Trial, steps: int, seed: int) -> Result:
    settings = {**trial.settings, "train.steps": steps, "checkpoint.every": steps, "seed": seed}
    settings |= MASKED_ALONE
    flags = [f"--config=mlm_fast:{trial.size}", *(f"--config.{key}={x}" for key, x in settings.items())]
    with tempfile.TemporaryDirectory() as scratch:
        cold = {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled"}
        _, seconds = python(str(ROOT / "main.py"), *flags, f"--workdir={scratch}/run", **cold)
        lines = list(map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines()))
    speed = statistics.median(line["tokens_per_s"] for line in lines)
    return Result(lines[-1]["valid_loss"], seconds, speed)


def run_peer(trial: Trial, asked: argparse.Namespace, seed: int) -> Result:
    """Its process also loads JAX for our rows and masks, so its own imports are timed apart."""
    settings = vars(trial) | {name: getattr(asked, f"peer_{name}") for name in ("steps", "rate", "batch")}
    flags = [f"--{name}={value}" for name, value in (settings | {"seed": seed}).items()]
    run = json.loads(python("-m", "benchmarks.speedrun.peers", "modernbert", *flags)[0])
    _, importing = python("-c", "from transformers import ModernBertForMaskedLM")
    return Result(
        run["curve"][-1][1], importing + run["seconds"], run["batch"] * LENGTH / run["seconds_per_step"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    Trial.add_arguments(parser)
    parser.add_argument("--target", type=float)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--peer_steps", type=int, required=True)
    parser.add_argument("--peer_rate", type=float, required=True)
    parser.add_argument("--peer_batch", type=int, default=16)
    asked = parser.parse_args()
    target, trial = asked.target or classic_target(asked.size), Trial.of(asked)
    trial.held_out()  # The text is tokenized here, on nobody's clock.

    ratios = []
    for seed in range(asked.seeds):
        ours, theirs = run_ours(trial, asked.steps, seed), run_peer(trial, asked, seed)
        for name, (loss, seconds, speed) in {"mlm_fast": ours, "ModernBERT": theirs}.items():
            verdict = "reaches" if loss <= target else "MISSES"
            metrics = f"{loss:.3f} {verdict} {target:.3f} in {seconds:.1f} s, at {speed:,.0f} tokens/s"
            print(f"{name:<11}seed {seed}: {metrics}", flush=True)
        ratios.append(ours.seconds / theirs.seconds)
    print(
        f"mlm_fast takes {statistics.mean(ratios):.2f} of the time ({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
