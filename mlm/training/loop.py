"""The training loop: it keeps the devices busy, and logs, measures and saves at intervals."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlm.console import Progress, log
from mlm.errors import Stopped, UserError
from mlm.models.model import Weights
from mlm.objectives import Objective
from mlm.objectives.evaluation import Measure
from mlm.objectives.terms import BASELINE
from mlm.optim.schedule import learning_rate
from mlm.pipeline.packing import Rows
from mlm.runtime.hosts import Hosts, Poll, StopRequest
from mlm.runtime.process import release_freed_memory
from mlm.runtime.profiling import Profile
from mlm.training.budget import steps_between_saves
from mlm.training.callbacks import Callbacks
from mlm.training.costs.flops import Utilisation, describe_utilisation
from mlm.training.experiment import Experiment
from mlm.training.step import Outcome, TrainState, TrainStep
from mlm.workdir.checkpoints import Checkpoints
from mlm.workdir.directory import Record, Workdir, shortfall
from mlm.workdir.metrics import Metrics
from mlm.workdir.summary import aside, headline

MAX_SKIPS_IN_A_ROW = 10

_count_tokens = jax.jit(jnp.count_nonzero)  # On the devices, since no host has all the rows.


class Window:
    """Adds up the steps since the last line of metrics."""

    def __init__(self) -> None:
        self.terms: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))
        self.gradient_norm = math.nan
        self.tokens = self.flops = 0
        self.began = time.monotonic()

    def add(self, outcome: Outcome, tokens: int, flops: int) -> None:
        """Counts one step. A skipped one took time, but has no loss."""
        self.tokens += int(tokens)
        self.flops += flops
        if outcome.applied:
            self.gradient_norm = float(outcome.gradient_norm)
            for name, term in outcome.terms.items():
                self.terms[name] += term

    def metrics(self, objective: Objective, utilisation: Utilisation) -> dict[str, float]:
        """Gives the mean of each term, and the speed."""
        seconds = time.monotonic() - self.began
        speed = {"tokens_per_s": self.tokens / seconds} | utilisation.metrics(self.flops / seconds)
        means = {name: x for name, x in objective.means(self.terms).items() if not name.startswith(BASELINE)}
        return means | speed | {"seconds": seconds, "gradient_norm": self.gradient_norm}


def train_on_trial(
    experiment: Experiment, step: TrainStep, steps: int, weights: Weights, change: Callable[[Rows], Rows]
) -> Weights:
    """The run's updates on a copy of `weights`, with nothing logged or saved."""
    state, mesh = step.start(jax.tree.map(jnp.copy, weights)), experiment.mesh
    for number in range(steps):
        rows = mesh.split_local(change(experiment.data.batches.part(number, mesh.local_rows)))
        state, outcome = step(state, rows, number, learning_rate(number, steps, experiment.config.train))
        jax.block_until_ready(outcome)
    return state.weights


class Loop:
    """Every host runs it. They take the same turns, since none acts on a signal or a clock of its own."""

    def __init__(
        self,
        experiment: Experiment,
        step: TrainStep,
        evaluate: Measure | None,
        record: Record,
        workdir: Workdir,
        hosts: Hosts,
        done: int,
    ) -> None:
        """For a run that has had `done` updates. Without held-out data, `evaluate` is None."""
        config, data = experiment.config, experiment.data
        self.config, self.objective, self.mesh = config, experiment.objective, experiment.mesh
        self.step, self.evaluate, self.hosts = step, evaluate, hosts
        self.done, self.steps = done, record.steps
        self.caveat = data.caveat  # With one, held-out metrics are marked, and rank no checkpoint.
        # An extended run stays in its last phase, and warms up and decays afresh.
        self.batches = data.batches_over(min(record.extended_from, default=self.steps))
        self.start = max(record.extended_from, default=0)
        self.save_every = steps_between_saves(config, data, self.steps)
        self.utilisation = Utilisation(experiment)
        self.profile = Profile(workdir.profiles, config.log.profile * hosts.is_first, done, self.steps)
        keep, keep_best = config.checkpoint.keep, config.checkpoint.keep_best
        self.checkpoints = Checkpoints(workdir.checkpoints, keep=keep, keep_best=keep_best)
        self.metrics = Metrics(workdir, done, written=hosts.is_first)
        self._margin = data.margin_over_start
        self._finish = functools.partial(
            self.objective.finish, data, experiment.model_def, self.mesh, facts=record.data
        )
        self._window = Window()
        self._unread: collections.deque[tuple[Outcome, jax.Array, int]] = collections.deque()
        self._skipped, self._skipped_in_a_row = self.metrics.latest("skipped_steps", 0), 0
        self._last_save, self._saved_step, self._poll = time.monotonic(), 0, Poll()
        self._baselines = self.evaluate(None) if self.evaluate else {}  # Always those of the held-out text.
        self._warned: set[str] = set()
        self._callbacks = Callbacks(config, workdir, hosts, self.mesh)

    def run(self, state: TrainState) -> None:
        """Takes `state` to the end of the budget."""
        with self.checkpoints, self.metrics, self._callbacks:
            self._callbacks.open(self.done)
            if self.done == 0 and self.config.init:
                self._log(state, 0, self._evaluate(state, 0))
                self._keep_start(state)
            self._compile(self.batches.part(self.done, self.mesh.local_rows))
            self._train(state, self.done)

    def _keep_start(self, state: TrainState) -> None:
        if self._margin is not None and (rank := shortfall(line := self.metrics.lines[-1])) is not None:
            self.checkpoints.save(0, *self.step.to_save(state), rank - self._margin, line)

    def _train(self, state: TrainState, done: int) -> None:
        log_every = self.config.log.every or (1 if self.steps < 200 else 10 if self.steps < 20_000 else 100)
        with (
            StopRequest() as stop,
            self.profile,
            Progress("Training", self.steps, done=done, unit="steps") as progress,
            contextlib.closing(self.batches.prefetch(done, self.steps, self.mesh.local_rows)) as batches,
        ):
            for step, rows in enumerate(batches, done + 1):
                rate = learning_rate(step - 1, self.steps, self.config.train, self.start)
                state = self._update(state, self.mesh.split_local(rows), step, rate)
                signal, overdue = self._interruptions(step, stop)
                # The step before is read only now, so the devices always have one in hand.
                self._read(leave=1)
                if signal:
                    log.info(f"Stopping after step {step:,}; signal again to quit without saving.")
                    self._save(state, step, rate, stopping=True)
                    raise Stopped(signal, self._saved_so_far())
                scheduled = step % self.save_every == 0 or step == self.steps
                if scheduled or overdue or self._callbacks.failed:
                    self._save(state, step, rate, evaluate=scheduled)
                elif step % log_every == 0:
                    self._log(state, step, self._train_metrics(rate))
                    self.checkpoints.check()
                progress.update(step, *self._notes())
            self.checkpoints.wait()  # Here a signal cannot yet cut the last save short.

    def _compile(self, own_rows: Rows) -> None:
        """Does now what would count against the first steps' speed."""
        rows = self.mesh.split_local(own_rows)
        self.utilisation.flops(rows)
        self.step.compile(rows)
        release_freed_memory()
        self.hosts.wait()  # A first collective gives up on a host that is still compiling.
        self._window = Window()

    def _update(self, state: TrainState, rows: Any, step: int, rate: float) -> TrainState:
        self.profile.before(step, state)
        progress = 1.0 if self.start else (step - 1) / max(self.steps - 1, 1)
        with jax.profiler.StepTraceAnnotation("step", step_num=step):
            state, outcome = self.step(state, rows, step - 1, rate, progress)
        self._unread.append((outcome, _count_tokens(rows["segments"]), self.utilisation.flops(rows)))
        self.profile.after(step, state)
        return state

    def _interruptions(self, step: int, stop: StopRequest) -> tuple[int, bool]:
        """The signal that any host has had, or 0, and whether by any host's clock it is time to save."""
        late = time.monotonic() - self._last_save > 60 * self.config.checkpoint.minutes
        signal, late_at = self._poll(stop.signal or 0, step if late else 0)
        return signal if step < self.steps else 0, late_at > self._saved_step

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            outcome, tokens, flops = jax.device_get(self._unread.popleft())
            self._window.add(outcome, tokens, flops)
            self._skipped += not outcome.applied
            self._skipped_in_a_row = 0 if outcome.applied else self._skipped_in_a_row + 1
            if self._skipped_in_a_row == 1:
                log.warning(f"skipped a step whose loss or gradient is not finite ({self._skipped} so far).")
            if self._skipped_in_a_row == MAX_SKIPS_IN_A_ROW:
                raise self._diverged(f"{MAX_SKIPS_IN_A_ROW} steps in a row were not finite")

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"training has diverged: {sign}. Start again with a train.learning_rate below "
            f"{self.config.train.learning_rate:g}, or with compute.precision=float32."
        )

    def _train_metrics(self, rate: float) -> dict[str, float]:
        self._read(leave=0)
        metrics = self._window.metrics(self.objective, self.utilisation)
        return metrics | {"learning_rate": rate, "skipped_steps": self._skipped} | self._baseline()

    def _baseline(self) -> dict[str, float]:
        return {name: value for name, value in self._baselines.items() if name == "baseline_loss"}

    def _evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        if not self.evaluate:
            return {}
        measured = self.evaluate(state.weights)
        self._baselines = {name: value for name, value in measured.items() if name.startswith(BASELINE)}
        metrics = {f"valid_{name}": value for name, value in measured.items() if name not in self._baselines}
        if not math.isfinite(metrics.get("valid_loss", 0)):
            raise self._diverged(f"the held-out loss is {metrics['valid_loss']} at step {step:,}")
        note = aside(self.caveat, measured)
        if "score" in measured:
            log.info(f"Step {step:,}: held-out {headline(measured)}{note}.")
        elif "valid_loss" not in metrics:
            log.warning("the held-out text is too short to have a chosen token; name more with data.valid.")
        else:
            log.info(
                f"Step {step:,}: held-out loss {metrics['valid_loss']:.3f}{self._beside_baseline()}{note}."
            )
        for sign in self.objective.warnings(measured) if 2 * step >= self.steps else []:
            if sign not in self._warned:
                log.warning(sign)
                self._warned.add(sign)
        return metrics | self._baselines | ({"unreliable": 1} if self.caveat else {})

    def _log(self, state: TrainState, step: int, metrics: dict[str, float]) -> None:
        self.metrics.write(step, self._callbacks(step, metrics, state.weights))
        self._window = Window()  # The callbacks' time is not the steps'.

    def _save(
        self, state: TrainState, step: int, rate: float, *, evaluate: bool = False, stopping: bool = False
    ) -> None:
        metrics = self._train_metrics(rate)
        if step == self.steps:
            weights, more = self._finish(state.weights)
            state, metrics = state._replace(weights=weights), metrics | more
        if evaluate or self._skipped_in_a_row:  # After a skip the weights are in doubt until measured.
            metrics |= self._evaluate(state, step)
        self.metrics.write(step, metrics if stopping else self._callbacks(step, metrics, state.weights))
        self.metrics.secure()
        rank, line = shortfall(metrics), self.metrics.lines[-1]
        self.checkpoints.save(
            step, *self.step.to_save(state), None if self.caveat else rank, None if rank is None else line
        )
        self._window, self._last_save, self._saved_step = Window(), time.monotonic(), step
        if stopping:  # The machine may be about to go, so a slow callback must not hold up the checkpoint.
            self.checkpoints.wait()
            self._callbacks(step, metrics, state.weights)
        if self._callbacks.failed:
            raise RuntimeError(f"a callback failed. {self._saved_so_far()}") from self._callbacks.fault

    def _saved_so_far(self) -> str:
        return f"Saved step {self._saved_step:,} of {self.steps:,}; the same command resumes."

    def _beside_baseline(self) -> str:
        return "".join(f" (baseline {value:.3f})" for value in self._baseline().values())

    def _notes(self) -> tuple[str, str]:
        line = self.metrics.lines[-1] if self.metrics.lines else {}
        if "loss" not in line:
            return "", ""
        note = f"loss {line['loss']:.3f}{self._beside_baseline()}, {line['tokens_per_s']:,.0f} tokens/s"
        return note, describe_utilisation(line)
