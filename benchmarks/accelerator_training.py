"""The real runs of `benchmarks/accelerator.py`: one killed and resumed, and a step of every recipe."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import mlm
from benchmarks.jobs import FAILED, OK, Results
from mlm.config import TASK_LENGTHS, TEACHERS_OBJECTIVE
from mlm.config.loading import SHIPPED
from mlm.console import log
from mlm.workdir.directory import Workdir

MAIN = Path(__file__).resolve().parents[1] / "main.py"
# Adapting needs a model to start from.
RECIPES = sorted({path.stem for path in SHIPPED.glob("*.py")} - {"embed_adapt"})
_LOSS_SPREAD = 0.05  # A GPU adds in no fixed order, so two runs drift apart.


def pretrain(results: Results, text: Path, folder: Path, size: str, steps: int, exact: bool) -> None:
    """Trains from the command line, unbroken and then with a SIGKILL. If `exact`, every bit must agree."""
    settings = {"data.train": text, "train.steps": steps, "checkpoint.every": steps // 4}
    command = [
        sys.executable,
        MAIN,
        f"--config=mlm_base:{size}",
        *(f"--config.{k}={v}" for k, v in settings.items()),
    ]
    whole, broken = Workdir(folder / "unbroken"), Workdir(folder / "killed")

    said = _finish([*command, f"--workdir={whole.path}"])
    last = whole.metrics_until(steps)[-1]
    loss, baseline = last["valid_loss"], last["baseline_loss"]
    how = re.findall(r"\w+, \w+ attention", said)[-1]
    found = f"held-out loss {loss:.3f}, baseline {baseline:.3f}"
    results.add(f"pretraining: {steps:,} steps at {size}, {how}", found, OK if loss < baseline else FAILED)

    command.append(f"--workdir={broken.path}")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not broken.saved_steps():
            time.sleep(0.02)
        process.kill()
    saved = max(broken.saved_steps(), default=0)
    if not 0 < saved < steps or f"after step {saved:,} of" not in _finish(command):
        raise RuntimeError(
            f"the run was killed at step {saved:,} of {steps:,}, and did not resume from there"
        )
    apart = abs(broken.metrics_until(steps)[-1]["valid_loss"] - loss)
    same = len({mlm.load(each.path).loaded.fingerprint for each in (whole, broken)}) == 1
    found = "the same bits" if same else f"other bits; held-out loss {apart:.4f} apart"
    agrees = same or (not exact and apart < _LOSS_SPREAD)
    results.add(f"pretraining: SIGKILL after step {saved:,}, and resume", found, OK if agrees else FAILED)


def _finish(command: Sequence[object]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise RuntimeError(f"training ended with status {done.returncode}: {done.stderr[-200:]}")
    return done.stderr


def recipe_groups(names: Sequence[str], count: int) -> list[list[str]]:
    """At most so many groups. Students follow their teacher, `mlm_base`, in one."""
    students = [name for name in names if mlm.load_config(name).objective == TEACHERS_OBJECTIVE]
    taught = ["mlm_base", *students] if students else []
    rest = [name for name in names if name not in taught]
    return [group for group in (taught, *(rest[first :: count - 1] for first in range(count - 1))) if group]


def step_recipes(results: Results, names: Sequence[str], text: Path, folder: Path) -> None:
    """Each trains at `tiny` for two steps, is measured and is saved, with the device's own arithmetic."""
    # The kernels' times, and why any is not used. The rest would say that two steps teach little.
    log.addFilter(lambda record: record.getMessage().startswith(("Attention", "using plain attention")))
    for name in names:
        with results.trying(f"recipe {name}"):
            config = mlm.load_config(f"{name}:tiny")
            config.train.steps = 2
            if config.objective not in TASK_LENGTHS:  # A task has its shipped examples.
                config.data.train = str(text)
            if config.objective == TEACHERS_OBJECTIVE:
                config.teacher = str(folder / "mlm_base")
            mlm.train(config, (workdir := Workdir(folder / name)).path)
            loss = workdir.metrics_until(2)[-1].get("loss", math.nan)
            found = f"loss {loss:.2f}, {next(iter(workdir.kernels().values()), 'plain')} attention"
            results.add(f"recipe {name}", found, OK if math.isfinite(loss) else FAILED)
