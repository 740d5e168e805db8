"""Gives transformers' ModernBERT an hour and `mlm_fast` a quarter of that, and compares their masked losses.

    python -m benchmarks.speedrun --data=FOLDER

Other flags, such as --tuning, go to `benchmarks.speedrun.peer`. Both models stay in the work directory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speedrun.trial import LENGTH, Trial
from mlm.analysis.runs import Run

ROOT = Path(__file__).parents[2]
BATCH, MICRO_BATCH = 32, 8  # So many rows stay in a CPU's cache. The peer is slower with them.
MASKED_ALONE = {"loss.duplicates": 0, "data.sentences": 0}  # The peer has no other aim either.


class Result(NamedTuple):
    loss: float
    seconds: float
    tokens: int

    def __str__(self) -> str:
        return f"{self.loss:.3f} in {self.seconds:,.0f} s, after {self.tokens:,} tokens"


def python(*arguments: str, **environment: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def run_ours(trial: Trial, minutes: float, workdir: Path) -> Result:
    """Its time is the whole command's, with nothing compiled."""
    settings = trial.settings | {"train.minutes": minutes, "train.batch": BATCH, "checkpoint.every": 100_000}
    settings |= MASKED_ALONE | {"train.micro_batch": MICRO_BATCH}
    flags = ["--config=mlm_fast:auto", *(f"--config.{key}={x}" for key, x in settings.items())]
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as cold:
        python(str(ROOT / "main.py"), *flags, f"--workdir={workdir}", JAX_COMPILATION_CACHE_DIR=cold)
    last = Run(workdir).lines[-1]
    return Result(last["valid_loss"], time.perf_counter() - began, int(last["step"]) * BATCH * LENGTH)


def run_peer(trial: Trial, minutes: float, workdir: Path, flags: list[str]) -> Result:
    """Its time is that of its steps alone."""
    flags = [f"--data={trial.data}", f"--size={trial.size}", f"--workdir={workdir}", *flags]
    last = json.loads(
        python("-m", "benchmarks.speedrun.peer", f"--minutes={minutes}", *flags).splitlines()[-1]
    )
    return Result(last["loss"], last["seconds"], last["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    Trial.add_arguments(parser)
    parser.add_argument("--minutes", type=float, default=60, help="the peer's")
    parser.add_argument("--share", type=float, default=0.25, help="of those, for mlm_fast")
    asked, for_peer = parser.parse_known_args()
    if asked.workdir.exists():
        parser.error(
            f"{asked.workdir} exists, and a finished run would take no time; name another --workdir."
        )
    trial = Trial(asked.data, asked.size)
    trial.held_out()  # The text is tokenized here, on nobody's clock.

    ours = run_ours(trial, asked.share * asked.minutes, asked.workdir / "ours")
    print(f"mlm_fast:   {ours}", flush=True)
    theirs = run_peer(trial, asked.minutes, asked.workdir, for_peer)
    print(f"ModernBERT: {theirs}")
    verdict = "reaches" if ours.loss <= theirs.loss else "MISSES"
    print(f"mlm_fast {verdict} the peer's loss in {ours.seconds / theirs.seconds:.2f} of the time.")


if __name__ == "__main__":
    main()
