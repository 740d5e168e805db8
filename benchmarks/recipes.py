"""Trains recipes one after another, and tabulates each held-out term beside its baseline.

python -m benchmarks.recipes bert t5 --size=tiny --config.data.train='text/*.txt' --config.train.minutes=3

Further flags go to every run. Finished runs are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path


def row(recipe: str, workdir: Path) -> str:
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    config, last = json.loads((workdir / "config.json").read_text()), lines[-1]
    names = [name.removeprefix("baseline_") for name in last if name.startswith("baseline_")]
    names = [name for name in names if name not in ("loss", "z_loss")] or ["loss"]
    terms = ", ".join(f"`{n}` {last[f'valid_{n}']:.3f} ({last[f'baseline_{n}']:.3f})" for n in names)
    tokens = last["step"] * config["train"]["batch"] * config["data"]["length"]
    speed = statistics.median(line["tokens_per_s"] for line in lines if "tokens_per_s" in line)
    return f"| `{recipe}` | {tokens / 1e6:.1f}M | {speed:,.0f} | {terms} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"), help="holds the work directories")
    arguments, flags = parser.parse_known_args()
    print("| Config | Tokens | Tokens/s | Held-out figure (baseline) |\n| --- | --- | --- | --- |")
    for recipe in arguments.recipes:
        run = [f"--config={recipe}:{arguments.size}", f"--workdir={arguments.out / recipe}", *flags]
        subprocess.run([sys.executable, "-m", "mlm", *run], check=True)
        print(row(recipe, arguments.out / recipe), flush=True)


if __name__ == "__main__":
    main()
