"""Turns a budget of any kind into a number of steps, once."""

import math
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.objectives.dataset import Dataset
from mlm.runtime.hosts import Hosts
from mlm.training.experiment import Experiment
from mlm.training.step import TrainState, TrainStep

MAX_STEPS = 2**31 - 1


def count_steps(config: Config, data: Dataset, by_the_clock: Callable[[float], int]) -> int | None:
    """The steps of the config's budget, or None if that is in epochs of text whose amount is not known.

    `by_the_clock` says how many steps fit in so many seconds.
    """
    train = config.train
    if train.steps or train.minutes:
        steps = train.steps or by_the_clock(60 * train.minutes)
    elif train.tokens:
        steps = train.tokens / data.tokens_per_step
    else:
        steps = train.epochs * data.steps_per_epoch if train.epochs else data.usual_steps()
    if steps == data.steps_per_epoch == math.inf:
        return None
    if steps > MAX_STEPS:
        raise UserError(f"the budget comes to more than {MAX_STEPS:,} steps; lower it or raise train.batch.")
    return max(1, math.ceil(round(steps, 6)))


def steps_between_saves(config: Config, data: Dataset, steps: int) -> int:
    """The interval of checkpoints, and so of held-out measurements."""
    return config.checkpoint.every or min(data.usual_save_interval(steps), 5_000)


def stopwatch() -> Callable[[], float]:
    began = time.monotonic()
    return lambda: time.monotonic() - began


def settle(
    experiment: Experiment, step: TrainStep, state: TrainState, hosts: Hosts, spent: Callable[[], float]
) -> int:
    """The steps of a run. Minutes are timed on a copy of `state`, so the run depends on the count alone."""
    config, data = experiment.config, experiment.data

    def by_the_clock(seconds: float) -> int:
        copied = jax.tree.map(jnp.copy, state)
        each = seconds_per_step(data, step, copied, min(0.02 * seconds, 20), hosts.agreed)
        if (left := (seconds - spent()) / each / (1 + data.folds)) < 1:
            log.warning(
                "compiling and timing have used up train.minutes; raise it, or choose a smaller size."
            )
        steps = int(min(max(left, 1), 2 * MAX_STEPS))
        evaluations = -(-steps // steps_between_saves(config, data, steps)) + bool(config.init)
        # A forward pass costs about a third of an update.
        return max(1, int(steps - evaluations * data.valid_rows / config.train.batch / 3))

    return hosts.agreed(count_steps(config, data, by_the_clock) or 0)


def seconds_per_step(
    data: Dataset, step: TrainStep, state: TrainState, patience: float, agreed: Callable[[bool], bool] = bool
) -> float:
    """The mean over the phases, timed for about `patience` seconds once compiled. It uses `state` up.

    Several hosts must time the same steps, so whether to go on is `agreed`.
    """
    log.info("Timing the first steps.")
    mean = 0.0
    for share, batches, *_ in (phase for phase in data.phases if phase.share):
        state, _ = jax.block_until_ready(step(state, batches[0], 0, 0.0))
        times: list[float] = []
        while not times or agreed(sum(times) < share * patience):
            rows, before = batches[len(times)], time.monotonic()
            state, _ = jax.block_until_ready(step(state, rows, len(times), 0.0))
            times.append(time.monotonic() - before)
        mean += share * statistics.mean(times[len(times) // 4 :])  # The first few run cold.
    return mean
