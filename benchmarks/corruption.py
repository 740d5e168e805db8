"""Times each recipe's corruption beside a whole training step of `mlm_base`, on rows of the same shape.

python -m benchmarks.corruption --config=mlm_base --config.data.train='text/*.txt' --config.train.batch=4

All use the tokenizer of that config. ELECTRA's includes sampling from the generator's logits, and BERT's the
making of pairs, which happens on the host.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mlm.cli.arguments import Parser
from mlm.config import load_config, resolve
from mlm.config.sizes import start_plainly
from mlm.console import log
from mlm.objectives import ReplacedTokens, find_objective
from mlm.objectives.terms import row_keys
from mlm.runtime import process
from mlm.training.experiment import Experiment

VARIANTS = {
    "tokens": ("mlm_base", "token"),
    "whole words": ("mlm_base", "word"),
    "pairs and tokens": ("bert", "token"),
    "spans and their boundaries": ("spanbert", "span"),
    "masks and samples": ("electra", "token"),
    "spans behind sentinels": ("t5", "token"),
}


def seconds_of(call: Callable[[], Any], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def corruption_seconds(base: Experiment, recipe: str, unit: str) -> float:
    config, batch = load_config(recipe), base.config.train.batch
    config.masking.unit, config.data.length = unit, base.config.data.length
    kind = find_objective(config.objective)
    objective = kind(resolve(config), kind.fit_tokenizer(base.start.tokenizer))
    rows = objective.rows(base.data.rows.store, config.data.length, "data.train")

    @jax.jit
    def corrupt(taken: Any, logits: Any) -> Any:
        corrupted = objective.corrupt_batch(row_keys(0, 0, np.arange(batch))[0], taken, 0.0)
        return corrupted if logits is None else objective.replace(logits, corrupted)

    logits = None
    if isinstance(objective, ReplacedTokens):
        slots = corrupt(rows.take(range(batch)), None)["at"].shape
        logits = jax.random.normal(jax.random.key(0), (*slots, base.start.tokenizer.size))
    return seconds_of(lambda: corrupt(rows.take(range(batch)), logits), rounds=21)


def main() -> None:
    parser = Parser(prog="python -m benchmarks.corruption", description=__doc__)
    parser.add_config()
    process.keep_freed_memory()
    log.setLevel("ERROR")
    start_plainly(config := parser.parse(sys.argv[1:]).config)  # AdamW is the quicker step.
    base = Experiment.of(config)
    step = base.step()
    states = [step.start(base.first_weights())]

    def update() -> Any:
        states.append(step(states.pop(), base.data.batches[0], 0, 1e-4)[0])
        return states

    whole = seconds_of(update, rounds=3)
    print(f"{base.describe()} Rows of {base.config.data.length}. A step takes {whole * 1e3:,.0f} ms.\n")
    print("| Corruption | Milliseconds | Share of the step |\n|---|---|---|")
    times = {name: corruption_seconds(base, *variant) for name, variant in VARIANTS.items()}
    for name, seconds in (times | {"all together": sum(times.values())}).items():
        print(f"| {name} | {seconds * 1e3:.1f} | {seconds / whole:.2%} |")


if __name__ == "__main__":
    main()
