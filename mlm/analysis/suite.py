"""Fine-tunes one model on a folder of tasks over several seeds, keeping each run's metrics as it ends."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlm import files
from mlm.analysis import stored
from mlm.analysis.ranking import Spread
from mlm.analysis.suite_tasks import Task, find_tasks
from mlm.config import TEACHERS_OBJECTIVE, Config, flatten
from mlm.config.trust import trusts_its_configs
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.download import short_name
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.objectives import find_objective
from mlm.tasks.classify.objective import Classifying
from mlm.tasks.fingerprint import fingerprint
from mlm.text.readers.examples import Reading
from mlm.training.resuming import is_free
from mlm.training.run import run
from mlm.workdir.directory import Workdir, held_out

MAX_SEEDS = 1_000


@dataclasses.dataclass(frozen=True)
class Results:
    """What `suite` found."""

    seeds: list[int]
    tasks: dict[str, dict[str, Spread]]  # By task, then by metric.
    average: Spread  # As in GLUE: a task's metrics are averaged first, and then the tasks.


@trusts_its_configs
def suite(
    config: Config,
    data: str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    tasks: Sequence[str] = (),
    seeds: int = 3,
    keep: bool = False,
) -> Results:
    """Trains `config` from its `init` on each task under `data`, with seeds counted up from its own.

    Runs whose metrics are in `workdir` are not repeated. Only with `keep` do their checkpoints stay.
    """
    _check(config, seeds)
    chosen = find_tasks(files.user_path(data), tasks)
    root = files.user_path(workdir) if workdir else Path("runs", f"suite-from-{short_name(config.init)}")
    settings = {key: value for key, value in flatten(config).items() if _bears_on_metrics(key)}
    settings |= _identity(load_model(config.init))
    numbers = list(range(config.seed, config.seed + seeds))
    contents = {task: _contents(task) for task in chosen}
    # Every task has its turn before any has a second, so that a faulty file shows early.
    trials = [
        _Trial(task, seed, root / task.name / f"seed-{seed}", settings | contents[task])
        for seed in numbers
        for task in chosen
    ]
    waiting = [trial for trial in trials if not trial.saved()]
    if len(waiting) < len(trials):
        log.info(f"{root} has {len(trials) - len(waiting)} of the {len(trials)} runs already.")
    for number, trial in enumerate(waiting, len(trials) - len(waiting) + 1):
        log.info(f"\nRun {number} of {len(trials)}: {trial.task.name}, seed {trial.seed}.")
        trial.carry_out(config, keep)
    for name, caveat in {trial.task.name: trial.saved().get("caveat") for trial in trials}.items():
        if caveat:
            log.warning(f"the metrics of {name} were {caveat}.")
    return _summary(trials, numbers)


@dataclasses.dataclass(frozen=True)
class _Trial:
    task: Task
    seed: int
    directory: Path
    settings: dict[str, Any]  # All that its metrics depend on, but for the seed.

    @property
    def _file(self) -> Path:
        return self.directory.with_suffix(".json")

    def carry_out(self, config: Config, keep: bool) -> None:
        config = copy.deepcopy(config)
        config.seed, config.data.train, config.data.valid = self.seed, self.task.train, self.task.dev
        config.task.few_shot = bool(config.task.few_shot)  # All models must be tuned alike.
        run(config, self.directory)
        workdir = Workdir(self.directory)
        best = workdir.metrics_at(workdir.step_to_use())
        saved = {"figures": held_out(best), "settings": self.settings, "caveat": workdir.record().caveat}
        stored.write(self._file, saved)
        if not keep:
            files.remove(self.directory)

    def saved(self) -> dict[str, Any]:
        """Empty until the run has finished, which must have been this very one."""
        saved = stored.read(self._file, figures=dict, settings=dict)
        stored.check_unchanged(self._file, saved.get("settings", {}), self.settings)
        return saved


def trains_a(kind: type, config: Config) -> bool:
    """Whether the objective that `config` names, a user's too, is a subclass of `kind`."""
    return config.objective != TEACHERS_OBJECTIVE and issubclass(find_objective(config.objective), kind)


def _identity(model: LoadedModel) -> dict[str, Any]:
    count = {"pretraining_tokens": model.pretraining_tokens} if model.pretraining_tokens else {}
    return {"init": model.fingerprint} | count  # The default rate follows the count.


def _check(config: Config, seeds: int) -> None:
    if not 1 <= seeds <= MAX_SEEDS:
        raise UserError(f"--seeds={seeds} must be a count from 1 to {MAX_SEEDS:,}; seed sets the first.")
    if not config.init:
        raise UserError("the suite needs a model to start from; set init.")
    if not trains_a(Classifying, config):
        raise UserError(f"the suite trains classifiers, but the config has objective={config.objective}.")
    if config.data.train or config.data.valid:
        raise UserError(
            "the suite sets data.train and data.valid for each task; name their folder in --data."
        )
    if config.hosts.count or config.hosts.detect:
        raise UserError("the suite runs on one host; give each host --tasks of its own instead.")


def _bears_on_metrics(key: str) -> bool:
    """Those that may not change when a run resumes, and those that say which checkpoint is the best."""
    is_aside = is_free(key) or key in ("seed", "distil.soft_everywhere")  # That is for text.
    return key in ("checkpoint.every", "checkpoint.keep_best") or not is_aside


def _contents(task: Task) -> dict[str, str]:
    return {"data.train": fingerprint(task.train, Reading()), "data.valid": fingerprint(task.dev, Reading())}


def _summary(trials: Sequence[_Trial], seeds: list[int]) -> Results:
    tasks: dict[str, dict[str, Spread]] = {}
    for task in dict.fromkeys(trial.task for trial in trials):
        runs = [trial.saved()["figures"] for trial in trials if trial.task == task]
        # A model that always gives one answer has no correlation, and GLUE counts that as 0.
        tasks[task.name] = {
            name: Spread.of([metrics.get(name, 0.0) for metrics in runs]) for name in task.judged_by(runs[0])
        }
    by_task = [np.mean([each.values for each in row.values()], axis=0) for row in tasks.values()]
    return Results(seeds, tasks, Spread.of(np.mean(by_task, axis=0).tolist()))
