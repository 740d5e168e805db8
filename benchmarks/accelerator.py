"""Checks and times this machine's accelerator in under ten minutes, with no network.

    python benchmarks/accelerator.py gather --text='text/*.txt'   # elsewhere, if that machine lacks packages
    python benchmarks/accelerator.py

Each result is printed and added to results.md as it comes. The status is 1 if a part fails or is unfinished.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # A script sees only its own directory.

from benchmarks import offline
from benchmarks.jobs import Job, Results, run_jobs

PARTS = ("pretraining", "checks", "recipes", "speed")
_UNTIMED_SHARE = 0.65  # Of the minutes, at most, if a race is to follow.
_RECIPE_GROUPS = 6
_MAX_WORKERS = _RECIPE_GROUPS + 3  # One for each untimed job.
_RECIPE_CHARACTERS = 300_000


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", nargs="?", choices=["gather", "run"], default="run")
    parser.add_argument(
        "--text", default="", help="real text; by default what was gathered, or the demonstration's"
    )
    gather = parser.add_argument_group("gather")
    gather.add_argument(
        "--packages", nargs="+", default=offline.PACKAGES, help="those that the machine lacks"
    )
    gather.add_argument("--python", default="3.12", help="its version of Python")
    gather.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    run = parser.add_argument_group("run")
    run.add_argument("--out", type=Path, default=Path("runs/accelerator"), help="the folder for results.md")
    run.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    run.add_argument("--recipes", nargs="+", help="shipped configs; by default all")
    run.add_argument("--minutes", type=float, default=9.5, help="what is unfinished by then is given up")
    run.add_argument("--workers", type=int, help="untimed parts at a time")
    run.add_argument("--size", help="of the race: by default base, and tiny on a CPU")
    run.add_argument("--lengths", type=int, nargs="+", default=[512, 128, 1_024])
    run.add_argument("--tokens", type=int, help="in a step, on each device; by default as memory allows")
    run.add_argument("--rounds", type=int, default=5)
    run.add_argument("--seconds", type=float, default=1.5, help="the length of a side's turn")
    return parser.parse_args()


def run(arguments: argparse.Namespace, results: Results, scratch: Path, carried: list[str]) -> None:
    import jax

    from benchmarks import accelerator_checks as checks
    from benchmarks import accelerator_speed as speed
    from benchmarks import accelerator_training as training
    from mlm.config.sizes import SIZES
    from mlm.errors import UserError, suggest

    if arguments.size not in (None, *SIZES):
        raise UserError(f"--size={arguments.size} is not known; {suggest(arguments.size, SIZES)}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        devices = apart.submit(speed.find_devices).result()
    on_cpu, python = devices.platform == "cpu", sys.version.split()[0]
    wheels = f" From gathered wheels: {', '.join(carried)}." if carried else ""
    results.start(f"Python {python} and JAX {jax.__version__} on {devices.number} x {devices.kind}.{wheels}")

    size, source = arguments.size or ("tiny" if on_cpu else "base"), arguments.text or offline.gathered_text()
    made_up, text, some_text = scratch / "made-up.txt", scratch / "text.txt.xz", scratch / "some.txt.xz"
    speed.write_text(made_up, SIZES[size].vocabulary)
    untimed = []
    if "pretraining" in arguments.only:
        offline.write_text(text, source, 2_000_000 if on_cpu else offline.TEXT_CHARACTERS)
        budget = ("tiny", 200) if on_cpu else ("small", 2_000)
        untimed.append(Job("pretraining", training.pretrain, (text, scratch, *budget, on_cpu)))
    if "checks" in arguments.only:
        config = speed.config_of("tiny", made_up, 256, 4 * devices.number)
        untimed += [Job("checks", checks.of_kernels, ()), Job("checks", checks.of_training, (config,))]
    # Only one process can hold a TPU.
    workers = arguments.workers or (
        1 if devices.platform == "tpu" else min(_MAX_WORKERS, os.cpu_count() or 1)
    )
    if "recipes" in arguments.only:
        offline.write_text(some_text, source, _RECIPE_CHARACTERS)
        groups = training.recipe_groups(arguments.recipes or training.RECIPES, _RECIPE_GROUPS)
        untimed += [
            Job(f"recipes {', '.join(g)}", training.step_recipes, (g, some_text, scratch)) for g in groups
        ]
    seconds, races = 60 * arguments.minutes, []
    for length in arguments.lengths if "speed" in arguments.only else ():
        rows = max(1, (arguments.tokens or devices.fitting_tokens) // length) * devices.number
        how = speed.config_of(size, made_up, length, rows), devices, arguments.rounds, arguments.seconds
        races.append(Job(f"speed at length {length}", speed.run, how))
    run_jobs(untimed, results, workers, seconds * (_UNTIMED_SHARE if races else 1))
    run_jobs(races, results, 1, seconds)


def main() -> int:
    arguments = parse()
    results = Results(arguments.out / "results.md")
    # So that the jobs are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="mlm-benchmark-", ignore_cleanup_errors=True) as directory:
        scratch = Path(directory)
        carried = offline.use_wheels(scratch / "site") if arguments.step == "run" else []
        from mlm.errors import UserError

        # Processes share a GPU.
        os.environ |= {"MLM_CACHE": directory, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(scratch / "compiled"))
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        try:
            if arguments.step == "gather":
                offline.gather(arguments.text, arguments.packages, arguments.python, arguments.processor)
                return 0
            arguments.out.mkdir(parents=True, exist_ok=True)
            run(arguments, results, scratch, carried)
        except UserError as error:
            sys.exit(f"error: {error}")
    return 0 if results.all_ok() else 1


if __name__ == "__main__":
    sys.exit(main())
