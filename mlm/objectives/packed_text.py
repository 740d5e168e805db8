"""How batches of packed text divide into phases and microbatches, and their default budget."""

import abc
import math
from typing import Self

import numpy as np

from mlm.config import Config, inherits_shape, is_demonstration, longest_row, scale_of
from mlm.objectives.dataset import (
    EPOCHS_FROM_INIT,
    MAX_EPOCHS_BY_DEFAULT,
    Dataset,
    MostRows,
    Phase,
)
from mlm.pipeline.batches import Batches, TwoPhases


class PackedText(Dataset, abc.ABC):
    """Batches of `train.batch` full rows, and perhaps a last phase of fewer and longer ones."""

    unit, uses_best = "rows", False

    def __init__(self, config: Config, ways: int) -> None:
        self.config, self._ways = config, ways
        train, length, longest = config.train, config.data.length, longest_row(config)
        self.tokens_per_step = train.batch * length
        shares = (
            {longest: 1} if longest == length else {length: 1 - train.long_share, longest: train.long_share}
        )
        self.phases = []
        for size, share in shares.items():
            rows = -(-train.batch * length // size)
            filler = -rows % ways
            batches = self.batches_of(size, rows, filler)
            self.phases.append(Phase(share, batches, rows + filler, batches.part(0, lambda _: np.arange(1))))

    @abc.abstractmethod
    def batches_of(self, length: int, batch: int, filler: int = 0) -> Batches:
        """Batches of so many rows of that `length`, and then `filler` rows of padding."""

    def batches_over(self, steps: int) -> Batches:
        first, last = self.phases[0], self.phases[-1]
        switch = steps - math.ceil(round(last.share * steps, 6))
        return first.batches if first is last else TwoPhases(first.batches, switch, last.batches)

    def usual_steps(self) -> float:
        by_size = scale_of(self.config).tokens / self.tokens_per_step
        if is_demonstration(self.config):
            return by_size
        if inherits_shape(self.config):
            return EPOCHS_FROM_INIT * self.steps_per_epoch
        return min(by_size, MAX_EPOCHS_BY_DEFAULT * self.steps_per_epoch)

    def usual_save_interval(self, steps: int) -> int:
        return max(steps // 1_000 * 100, 100)

    def largest_micro_batch(self, max_rows: MostRows) -> int:
        longest = self.phases[-1]
        fit = max_rows(longest.sample, _divisors(longest.rows // self._ways))
        # As many short rows as hold the tokens of the long ones.
        return self._micro_batch_within(fit * (longest_row(self.config) // self.config.data.length))

    def smaller_micro_batch(self, micro_batch: int) -> int:
        return self._micro_batch_within(-(-micro_batch // self._ways // 2)) if micro_batch > self._ways else 0

    def split(self, micro_batch: int) -> tuple[Self, int]:
        return self, -(-self.config.train.batch // micro_batch)

    def _micro_batch_within(self, rows: int) -> int:
        return self._ways * max(n for n in _divisors(self.config.train.batch // self._ways) if n <= rows)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
