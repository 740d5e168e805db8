"""Times the whole training step, input included, beside PyTorch transformers.

    python -m benchmarks.step --config=mlm_base:mini --config.data.train='text/*.txt'

Each contender has a process of its own. The peer's tunings are tried one on top of the other and kept where
they help; then the finalists take turns, so that a busy machine slows them alike.
"""

import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mlm.cli.arguments import Parser
from mlm.config import Config
from mlm.config.sizes import start_plainly
from mlm.console import log
from mlm.masking import most_chosen
from mlm.models.architecture import Architecture
from mlm.pipeline.packing import FRAME
from mlm.runtime import process
from mlm.training.experiment import Experiment

VOCABULARY = 30_522
TUNINGS = ("allocator", "bf16", "torch.compile", "eager attention")

_trainer: Any = None  # In a contender's process.


def _start(config: Config, tuning: Sequence[str] | None) -> tuple[Config, Architecture, str]:
    global _trainer
    log.setLevel("ERROR")
    start_plainly(config)  # So that both sides do the same arithmetic.
    if tuning is None:
        from benchmarks import step_ours

        process.keep_freed_memory()
        _trainer = step_ours.Trainer(experiment := Experiment.of(config))
    else:
        import jax

        from benchmarks import step_peer

        jax.config.update("jax_platforms", "cpu")  # The peer takes only its rows from us.
        if "allocator" in tuning:
            process.keep_freed_memory()
        _trainer = step_peer.Trainer(experiment := Experiment.of(config), tuning)
    _trainer.train(2)
    return experiment.config, experiment.start.architecture, experiment.mesh.device.device_kind


def _call(method: str, *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return getattr(_trainer, method)(*arguments), time.perf_counter() - began


class Contender:
    """A warmed-up trainer in another process: ours, or with a `tuning`, the peer."""

    def __init__(self, config: Config, tuning: Sequence[str] | None, seconds: float) -> None:
        self.tuning, self.speeds = tuning, []
        self.name = "mlm" if tuning is None else f"transformers, {' + '.join(tuning) or 'as shipped'}"
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.config, self.architecture, self.device = self._process.submit(_start, config, tuning).result()
        self.set_turn(seconds)

    def set_turn(self, seconds: float) -> None:
        self._steps = max(1, round(seconds / self._process.submit(_call, "train", 1).result()[1]))

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, *arguments).result()[0]

    def take_turn(self) -> None:
        (tokens, self.loss), seconds = self._process.submit(_call, "train", self._steps).result()
        self.speeds.append(tokens / seconds)

    def close(self) -> None:
        self._process.shutdown()


def race(contenders: Sequence[Contender], rounds: int) -> None:
    for contender in contenders:
        contender.speeds.clear()
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()


def ratio(one: Contender, other: Contender) -> float:
    return statistics.median(a / b for a, b in zip(one.speeds, other.speeds, strict=True))


def best_tuned(config: Config, seconds: float) -> Contender:
    print("Tuning the peer, from logits at the chosen positions only and fused AdamW:", flush=True)
    best = Contender(config, ["chosen logits"], seconds)
    for tuning in TUNINGS:
        if tuning == "bf16" and config.compute.precision == "float32":
            print(f"  {tuning}: not tried, since compute.precision=float32 holds for both sides")
            continue
        if tuning == "bf16" and (gain := best.ask("matmul_peak", "bfloat16") / best.ask("matmul_peak")) < 0.8:
            print(f"  {tuning}: not tried, since its matrix products run at {gain:.2f} of float32's speed")
            continue
        rival = Contender(config, [*(best.tuning or ()), tuning], seconds)
        race([best, rival], rounds=5)
        print(f"  {tuning}: {ratio(rival, best):.2f} times as fast", flush=True)
        best, beaten = (rival, best) if ratio(rival, best) > 1 else (best, rival)
        beaten.close()
    return best


def flops_per_token(contender: Contender) -> float:
    """Of this contender's matrix products, forward and backward; known for the plain masked LM only."""
    arch, length = contender.architecture, contender.config.data.length
    if contender.config.objective != "masked_lm" or arch.relative_positions == "disentangled":
        return math.nan
    chosen = most_chosen(length - FRAME, contender.config.masking.rate) / length
    keys_and_values = 2 * arch.width**2
    rest = 2 * arch.width**2 + 2 * length * arch.width + (2 + arch.gated) * arch.width * arch.ffn_width
    layers = arch.layers - (1 - chosen) * (contender.tuning is None)
    head = (arch.width + arch.vocab_size) * arch.width * (1 if contender.tuning == [] else chosen)
    return 6 * (arch.layers * keys_and_values + layers * rest + head)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in info.split()]
    return ", ".join([name[1] if name else platform.processor(), f"{os.cpu_count()} cores", *features])


def main() -> None:
    parser = Parser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_config()
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=3, help="the length of a turn")
    parser.add_argument(
        "--tuning",
        nargs="+",
        choices=[*TUNINGS, "AdamW"],
        action="append",
        help="a set for the peer, instead of a search",
    )
    arguments = parser.parse(sys.argv[1:])
    config = arguments.config
    config.tokenizer.size = config.tokenizer.size or VOCABULARY
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

    ours = Contender(config, None, arguments.seconds)
    print(f"CPU: {cpu_name()}\nmlm: {ours.ask('describe')} Rows of {ours.config.data.length}.")
    if arguments.tuning:
        tuned = [Contender(config, ["chosen logits", *each], arguments.seconds) for each in arguments.tuning]
    else:
        tuned = [best_tuned(config, arguments.seconds)]
    shipped = Contender(config, [], arguments.seconds)
    race(finalists := [ours, *tuned, shipped], arguments.rounds)
    peak = max(*(ours.ask("matmul_peak") for _ in range(3)), tuned[0].ask("matmul_peak"))

    print(f"Peer: {shipped.ask('describe')}\nMatmul peak: {peak / 1e9:,.0f} GFLOP/s on {ours.device}.\n")
    print("| Trainer | Tokens/s | Range | Share of peak | mlm is faster by |\n|---|---|---|---|---|")
    for each in finalists:
        speed = statistics.median(each.speeds)
        share = "" if math.isnan(flops := flops_per_token(each)) else f"{speed * flops / peak:.0%}"
        print(
            f"| {each.name} | {speed:,.0f} | {min(each.speeds):,.0f} to {max(each.speeds):,.0f} "
            f"| {share} | {ratio(ours, each):.2f} |"
        )
    step_seconds = ours.config.train.batch * ours.config.data.length / statistics.median(ours.speeds)
    print(f"\nMaking a batch takes {ours.ask('input_seconds') / step_seconds:.2%} of our step's time.")


if __name__ == "__main__":
    main()
