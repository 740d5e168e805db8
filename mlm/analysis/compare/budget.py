"""What each run may spend, and the steps that this buys a variant."""

import math
from typing import NamedTuple

from mlm.errors import UserError
from mlm.training.budget import MAX_STEPS, seconds_per_step
from mlm.training.costs.flops import Utilisation
from mlm.training.costs.footprint import explain_out_of_memory, fit_to_memory
from mlm.training.experiment import Experiment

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
                steps = seconds / seconds_per_step(
                    experiment.data, step, state, min(_TIMED_SHARE * seconds, _MAX_SECONDS_TIMED)
                )
        elif self.kind == "flops":
            count = Utilisation(experiment).flops
            steps = self.amount / sum(
                share * count(batches[0]) for share, batches, *_ in experiment.data.phases
            )
        else:
            steps = self.amount / (experiment.config.train.batch * experiment.config.data.length)
        if not 1 <= steps <= MAX_STEPS:
            raise UserError(f"{self} comes to {steps:,.2g} steps; it must be from 1 to {MAX_STEPS:,}.")
        return round(steps)
