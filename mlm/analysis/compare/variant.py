"""One variant in a comparison: its settings, the steps that its budget buys, and its runs."""

import copy
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm.analysis import stored
from mlm.analysis.compare.evaluators import Evaluator
from mlm.analysis.runs import Run
from mlm.analysis.suite import trains_a
from mlm.config import BUDGETS, Config, default_config, flatten, inherits_shape
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import find_tokenizer, load_model
from mlm.objectives.text_data import Texts
from mlm.tasks.base import Task
from mlm.text.digests import digest_of
from mlm.training.budget import MAX_STEPS, seconds_per_step
from mlm.training.costs.flops import Utilisation
from mlm.training.costs.footprint import explain_out_of_memory, fit_to_memory
from mlm.training.experiment import Experiment
from mlm.training.resuming import is_free
from mlm.training.run import run
from mlm.workdir.directory import Workdir
from mlm.workdir.migrations import with_earlier_defaults

COSTS = ("tokens", "flops", "minutes")
_DIVERGED, _SETTINGS = "diverged", "settings.json"
_LONGEST_DIRECTORY = 100
_TIMED_SHARE = 0.1
_MAX_SECONDS_TIMED = 30


class Budget(NamedTuple):
    """What each run may spend."""

    kind: str  # `flops`, `tokens` or `minutes`.
    amount: float

    @classmethod
    def of(cls, **amounts: float | None) -> "Budget":
        """The one of `amounts` that is given."""
        given = [cls(kind, float(amount)) for kind, amount in amounts.items() if amount is not None]
        if len(given) != 1:
            raise UserError("give one budget for each run: --flops, --tokens or --minutes.")
        if not 0 < given[0].amount < math.inf:
            raise UserError(f"{given[0]} must be a finite number above 0.")
        return given[0]

    def __str__(self) -> str:
        return f"--{self.kind}={self.amount:g}"

    def steps(self, experiment: Experiment) -> int:
        """The steps that it buys, counted once for all seeds so that those differ by chance alone."""
        if self.kind == "minutes":
            with explain_out_of_memory(experiment):
                seconds = 60 * self.amount
                experiment, step = fit_to_memory(experiment)
                state = step.start(experiment.first_weights())
                timed = min(_TIMED_SHARE * seconds, _MAX_SECONDS_TIMED)
                steps = seconds / seconds_per_step(experiment.data, step, state, timed)
        elif self.kind == "flops":
            count, phases = Utilisation(experiment).flops, experiment.data.phases
            steps = self.amount / sum(share * count(batches[0]) for share, batches, *_ in phases)
        else:
            steps = self.amount / (experiment.config.train.batch * experiment.config.data.length)
        if not 1 <= steps <= MAX_STEPS:
            raise UserError(f"{self} comes to {steps:,.2g} steps; it must be from 1 to {MAX_STEPS:,}.")
        return round(steps)


class Variant:
    """A config with the comparison's tokenizer and budget in place of its own."""

    def __init__(
        self, name: str, config: Config, texts: Texts, *, tokenizer: str, budget: Budget, root: Path
    ) -> None:
        self.name, self.directory = name, root / directory_name(name)
        self._saved = stored.read(self.directory / _SETTINGS, settings=dict, steps=int, length=int)
        self._config, self._budget = with_earlier_defaults(config, self._saved.get("settings", {})), budget
        self._config.train.update(dict.fromkeys(BUDGETS))
        plain = flatten(default_config().tokenizer)  # The shared tokenizer takes the place of its own.
        self._config.tokenizer.update(plain | {"add_words": config.tokenizer.add_words})
        settings = flatten(self._config) | {
            **{f"the text of data.{part}": digest for part, digest in texts.fingerprints().items()},
            **{key: load_model(config[key]).fingerprint for key in ("init", "teacher") if config[key]},
            "the tokenizer": find_tokenizer(tokenizer).fingerprint,
            "the budget": budget,
        }
        del settings["name"], settings["seed"]
        self.settings = json.loads(json.dumps(settings))
        """All that its metrics depend on, but for the seed."""
        if not inherits_shape(config):
            self._config.tokenizer.path = tokenizer
        self.steps, self.length, self.fills_masks, self.caveat = 0, 0, True, ""

    def settle(self) -> None:
        """Checks the config, reads its text and counts its steps, unless an earlier call has."""
        file, saved = self.directory / _SETTINGS, self._saved
        fixed = {key: value for key, value in self.settings.items() if self._matters(key)}
        try:
            stored.check_unchanged(self.directory, saved.get("settings", {}), fixed)
        except UserError:
            if any(self.directory.glob("seed-*.json")) or any(self.directory.glob("seed-*/checkpoints/*")):
                raise
            saved = {}
        if not saved:
            experiment = Experiment.of(self._config)
            check_pretrains(experiment.config)  # Only now is it known what a teacher teaches.
            saved = {
                "steps": self._budget.steps(experiment),
                "length": experiment.config.data.length,
                "fills_masks": "masked_lm" in experiment.heads,
                "caveat": experiment.data.caveat,
            }
            stored.write(file, saved | {"settings": self.settings})
        self.steps, self.length = saved["steps"], saved["length"]
        self.fills_masks, self.caveat = saved.get("fills_masks", True), saved.get("caveat", "")

    def metrics(self, seed: int) -> dict[str, Any]:
        """What is known so far of one run: its `COSTS`, and metrics by the evaluators' keys."""
        return stored.read(self._file(seed), figures=dict).get("figures", {})

    def resolved(self, seed: int) -> dict[str, Any]:
        """The settings as one run filled them in; as they were given, if it has been deleted."""
        path = self._file(seed).with_suffix("")
        return Run(path).settings if Workdir(path).has_run() else flatten(self._config)

    def has_diverged(self, seeds: Sequence[int]) -> bool:
        """Whether any of those runs has diverged."""
        return any(_DIVERGED in self.metrics(seed) for seed in seeds)

    def lacks(self, seed: int, evaluators: Sequence[Evaluator]) -> list[Evaluator]:
        """The evaluators that have yet to measure one run."""
        return [evaluator for evaluator in evaluators if evaluator.key not in self.metrics(seed)]

    def carry_out(self, seed: int, evaluators: Sequence[Evaluator]) -> None:
        """Trains or resumes one run, and keeps each metric as soon as it is measured."""
        workdir, config = Workdir(self._file(seed).with_suffix("")), copy.deepcopy(self._config)
        config.seed, config.train.steps = seed, self.steps
        if workdir.saved_steps():  # The run has its own copy, and the comparison may have moved.
            config.tokenizer.path = workdir.record().config["tokenizer"]["path"]
        try:
            run(config, workdir.path)
        except UserError as error:
            if not str(error).startswith("training has diverged"):
                raise
            log.warning(f"{self.name} is left out: {error}")  # In a sweep of rates, that is a result.
            self._add(seed, {_DIVERGED: True})
            return
        last = Run(workdir.path).lines[-1]
        self._add(seed, {cost: last[cost] for cost in COSTS})
        for evaluator in self.lacks(seed, evaluators):
            self._add(seed, {evaluator.key: evaluator.measure(workdir.path, seed)})

    def _file(self, seed: int) -> Path:
        return self.directory / f"seed-{seed}.json"

    def _add(self, seed: int, metrics: dict[str, Any]) -> None:
        stored.write(self._file(seed), {"figures": self.metrics(seed) | metrics})

    def _matters(self, key: str) -> bool:
        return not is_free(key) or (self._budget.kind == "minutes" and key.startswith("compute."))


def check_pretrains(config: Config) -> None:
    """Refuses a config that fine-tunes."""
    if trains_a(Task, config):
        raise UserError("it fine-tunes, and only pretraining is compared; see `suite`.")


def directory_name(name: str) -> str:
    """Makes a variant's name safe as a directory's.

    >>> directory_name("mlm_base:tiny masking.unit=word")
    'mlm_base-tiny-masking.unit=word'
    """
    plain = re.sub(r"[^\w.=+-]+", "-", name, flags=re.ASCII).strip(".-")
    if plain and len(plain) <= _LONGEST_DIRECTORY:
        return plain
    return plain[:_LONGEST_DIRECTORY] + digest_of(name)[:8]
