"""What each run may spend, and the steps that this buys a variant."""

import math
import statistics
import time
from typing import NamedTuple

import jax

from mlm.console import log
from mlm.errors import UserError
from mlm.pipeline.batches import Batches
from mlm.training.budget import MAX_STEPS
from mlm.training.costs.footprint import fitted_step
from mlm.training.costs.out_of_memory import explain_out_of_memory
from mlm.training.costs.utilisation import Utilisation
from mlm.training.experiment import Setup

_FEWEST_TIMED = 4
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

    def steps(self, setup: Setup) -> int:
        """The steps that it buys, counted once for all seeds so that those differ by chance alone."""
        if self.kind == "minutes":
            with explain_out_of_memory(setup):
                seconds = 60 * self.amount
                steps = seconds / _seconds_per_step(setup, min(_TIMED_SHARE * seconds, _MAX_SECONDS_TIMED))
        elif self.kind == "flops":
            count = Utilisation(setup).flops
            steps = self.amount / sum(share * count(batches[0]) for batches, share in _phases(setup))
        else:
            steps = self.amount / (setup.config.train.batch * setup.config.data.length)
        if not 1 <= steps <= MAX_STEPS:
            raise UserError(f"{self} comes to {steps:,.2g} steps; it must be from 1 to {MAX_STEPS:,}.")
        return round(steps)


def _phases(setup: Setup) -> list[tuple[Batches, float]]:
    """Each kind of batch, and its share of the steps."""
    if setup.long_batches is None:
        return [(setup.data.batches, 1.0)]
    share = setup.config.train.long_share
    return [(setup.data.batches, 1 - share), (setup.long_batches, share)]


def _seconds_per_step(setup: Setup, patience: float) -> float:
    """Compiling does not count: the first variant would pay for a program that others find in the cache."""
    log.info("Timing some steps.")
    step, mean = fitted_step(setup), 0.0
    state = step.start(setup.first_weights())
    for batches, share in _phases(setup):
        times: list[float] = []
        while len(times) <= _FEWEST_TIMED or sum(times[1:]) < share * patience:
            rows, began = batches[len(times)], time.monotonic()
            state, _ = jax.block_until_ready(step(state, rows, len(times), 0.0))
            times.append(time.monotonic() - began)
        mean += share * statistics.fmean(times[1 + len(times) // 4 :])  # The first few run cold.
    return mean
