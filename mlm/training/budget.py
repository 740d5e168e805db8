"""Turns a budget of any kind into a number of steps, once."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from mlm.config import Config, inherits_shape, is_demonstration, is_task, scale_of
from mlm.console import log
from mlm.errors import UserError
from mlm.pipeline.batches import Batches
from mlm.training.step import TrainState, TrainStep

MAX_STEPS = 2**31 - 1
MAX_EPOCHS_BY_DEFAULT = 40  # BERT's number.
EPOCHS_FROM_INIT = 3
FEWEST_TASK_STEPS = 300  # A small set of examples gets more epochs, or a new head would hardly move.


def count_steps(
    config: Config, rows_per_epoch: int, by_the_clock: Callable[[float], int], tokens_per_epoch: int = 0
) -> int:
    """`by_the_clock` says how many steps fit in so many seconds.

    Tokens count `data.length` a row, but a task's count as they are, if `tokens_per_epoch` is given.
    """
    train = config.train

    def of_tokens(tokens: float) -> float:
        if is_task(config) and tokens_per_epoch:
            return of_epochs(tokens / tokens_per_epoch)
        return tokens / (train.batch * config.data.length)

    def of_epochs(epochs: float) -> float:
        return epochs * rows_per_epoch / train.batch

    if train.steps:
        steps = train.steps
    elif train.minutes:
        steps = by_the_clock(60 * train.minutes)
    elif train.tokens:
        steps = of_tokens(train.tokens)
    elif is_task(config) and not train.epochs:
        steps = max(of_epochs(EPOCHS_FROM_INIT), min(FEWEST_TASK_STEPS, of_epochs(MAX_EPOCHS_BY_DEFAULT)))
    elif train.epochs or (inherits_shape(config) and not is_demonstration(config)):
        steps = of_epochs(train.epochs or EPOCHS_FROM_INIT)
    elif is_demonstration(config):
        steps = of_tokens(scale_of(config).tokens)
    else:
        steps = min(of_tokens(scale_of(config).tokens), of_epochs(MAX_EPOCHS_BY_DEFAULT))
    if steps > MAX_STEPS:
        raise UserError(f"the budget comes to more than {MAX_STEPS:,} steps; lower it or raise train.batch.")
    return max(1, math.ceil(round(steps, 6)))


def steps_between_saves(config: Config, steps: int) -> int:
    usual = -(-steps // 6) if is_task(config) else max(steps // 1_000 * 100, 100)
    return config.checkpoint.every or min(usual, 5_000)


def stopwatch() -> Callable[[], float]:
    began = time.monotonic()
    return lambda: time.monotonic() - began


def steps_by_the_clock(
    seconds: float,
    spent: Callable[[], float],
    step: TrainStep,
    state: TrainState,
    phases: Sequence[tuple[Batches, float]],
    overhead: Callable[[int], float],
    agreed: Callable[[bool], bool] = bool,
) -> int:
    """Times some steps on a copy of `state`, so that the run itself depends on the count alone.

    Each of the `phases` is some batches and the share of the steps that have them.
    The time `spent` by the end of this comes out of the `seconds`, as does `overhead(steps)`, in steps.
    Several hosts must time the same steps, so whether to go on is `agreed`.
    """
    log.info("Timing the first steps.")
    state, per_step = jax.tree.map(jnp.copy, state), 0.0
    for batches, share in (phase for phase in phases if phase[1]):
        state, _ = jax.block_until_ready(step(state, batches[0], 0, 0.0))
        times: list[float] = []
        while not times or agreed(sum(times) < share * min(0.02 * seconds, 20)):
            before = time.monotonic()
            state, _ = jax.block_until_ready(step(state, batches[len(times)], len(times), 0.0))
            times.append(time.monotonic() - before)
        per_step += share * statistics.mean(times[len(times) // 4 :])
    steps = (seconds - spent()) / per_step
    if steps < 1:
        log.warning("compiling and timing have used up train.minutes; raise it, or choose a smaller size.")
    steps = min(max(steps, 1), 2 * MAX_STEPS)
    return max(1, int(steps - overhead(int(steps))))
