"""Batches of packed text: their phases and microbatches, and the default budget."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from mlm.config import inherits_shape, is_demonstration, longest_row, scale_of
from mlm.errors import UserError
from mlm.objectives.dataset import EPOCHS_FROM_INIT, MAX_EPOCHS_BY_DEFAULT, Dataset, MaxRows, Phase
from mlm.objectives.evaluation import HeldOut, log_frequencies_of
from mlm.objectives.held_out import Source
from mlm.pipeline.batches import Batches, EvaluationRows, TrainingBatches, TwoPhases
from mlm.pipeline.packing import PackedRows, Rows

if TYPE_CHECKING:
    from mlm.objectives.base import Objective

_SAMPLED_AT_A_TIME = 1 << 21  # Tokens.


class PackedText(Dataset):
    """Batches of `train.batch` full rows, and perhaps a last phase of fewer and longer ones.

    Each source is drawn by its share, and at the end by any `final_shares`, without what it holds out.
    """

    unit, uses_best = "rows", False

    def __init__(
        self,
        objective: "Objective",
        sources: list[Source],
        shares: list[float],
        vocab_size: int,
        ways: int,
        caveat: str = "",
        final_shares: Sequence[float] = (),
    ) -> None:
        self.objective, self.config, self.caveat = objective, objective.config, caveat
        self.sources, self.shares, self._final_shares, self._ways = sources, shares, final_shares, ways
        train, length, longest = self.config.train, self.config.data.length, longest_row(self.config)
        long_share = train.long_share if longest > length else 0
        self.phases = [self._phase(1 - long_share, length)]
        self.phases += [self._phase(long_share, longest)] if long_share else []
        self.batches: TrainingBatches = cast(TrainingBatches, self.phases[0].batches)
        self.tokens_per_step = train.batch * length
        self.steps_per_epoch = self.batches.rows_per_epoch / train.batch
        reports = [source.rows.store.report for source in sources]
        self.sizes = {name: sum(getattr(each, name) for each in reports) for name in ("documents", "tokens")}
        self.valid_rows = sum(len(source.valid.indices) for source in sources if source.valid)
        own = [log_frequencies_of(source.counts, objective.tokenizer, vocab_size) for source in sources]
        self.log_frequencies = np.log(sum(share * np.exp(x) for x, share in zip(own, shares, strict=True)))
        """[V], in the training text as it is drawn."""
        # Each source is set against its own frequencies, so that knowing the language is no feat.
        self.held_out = [HeldOut(s.valid, x, s.name) for s, x in zip(sources, own, strict=True) if s.valid]

    def _phase(self, share: float, length: int) -> Phase:
        """Its batches hold as many tokens as the first phase's, and rows of padding if devices need them."""
        rows = -(-self.config.train.batch * self.config.data.length // length)
        batches = self.batches_of(length, rows, filler := -rows % self._ways)
        return Phase(share, batches, rows + filler, batches.part(0, lambda _: np.arange(1)))

    @property
    def rows(self) -> PackedRows:
        """Those of the first source, which without a mixture is all the text."""
        return self.sources[0].rows

    def batches_of(self, length: int, batch: int, filler: int = 0) -> TrainingBatches:
        """At any length, rows leave out the same held-out text."""
        parts = []
        for source, share in zip(self.sources, self.shares, strict=True):
            rows, label = source.rows, source.name or "data.train"
            if length != self.config.data.length:
                rows = self.objective.rows(source.rows.store, length, label)
            parts.append(source.training_rows(rows, share))
            if not len(parts[-1]):
                raise UserError(f"{label} is too short for rows of {length}; lower train.long_factor.")
        return TrainingBatches(parts, batch, self.config.seed, filler, self.config.data.version)

    def sample(self, tokens: int) -> Iterator[Rows]:
        """Evenly spaced training rows, some at a time. Each source has its share of `tokens`, if it can."""
        length = self.config.data.length
        for source in self.batches.sources:
            count = min(len(source), math.ceil(source.share * tokens / length))
            indices = source.indices(np.arange(count) * len(source) // count)
            for part in np.array_split(indices, min(count, math.ceil(count * length / _SAMPLED_AT_A_TIME))):
                yield source.rows.take(part)

    def reports(self) -> list[dict[str, object]]:
        return [
            ({"source": source.name} if source.name else {})
            | dataclasses.asdict(source.rows.store.report)
            | {"rows": len(source.rows), "store": str(source.rows.store.directory)}
            for source in self.sources
        ]

    def describe(self) -> str:
        rows, tokens = [source.rows for source in self.sources], self.sizes["tokens"]
        samples = [r.take(EvaluationRows.spread_over(r, 100_000 // len(rows)).indices) for r in rows]
        real = np.average([(sample["segments"] > 0).mean() for sample in samples], weights=self.shares)
        whence = (
            "of held-out text" if self.config.data.valid or not self.config.data.train else "held out of them"
        )
        lines = [
            f"{sum(map(len, rows)):,} rows of {rows[0].length}, {real:.1%} real tokens; measuring on "
            f"{self.valid_rows:,} rows {whence}."
        ]
        lines += [
            f"  {source.name}: {len(source.rows.store.tokens) / tokens:.1%} of the text, drawn {share:.1%}"
            for source, share in zip(self.sources, self.shares, strict=True)
            if source.name
        ]
        return "\n".join(lines)

    def batches_over(self, steps: int) -> Batches:
        def before_last(share: float) -> int:
            return steps - math.ceil(round(share * steps, 6))

        def remixed(phase: Phase, begins: int) -> Batches:
            if not (self._final_shares and self.config.data.final_share):
                return phase.batches
            own, switch = cast(TrainingBatches, phase.batches), before_last(self.config.data.final_share)
            own_steps = max(0, switch - begins)
            return TwoPhases(own, own_steps, own.after(own_steps, self._final_shares))

        first, last = self.phases[0], self.phases[-1]
        if first is last:
            return remixed(first, 0)
        return TwoPhases(remixed(first, 0), begins := before_last(last.share), remixed(last, begins))

    def usual_steps(self) -> float:
        by_size = scale_of(self.config).tokens / self.tokens_per_step
        if is_demonstration(self.config):
            return by_size
        if inherits_shape(self.config):
            return EPOCHS_FROM_INIT * self.steps_per_epoch
        return min(by_size, MAX_EPOCHS_BY_DEFAULT * self.steps_per_epoch)

    def usual_save_interval(self, steps: int) -> int:
        return max(steps // 1_000 * 100, 100)

    def largest_micro_batch(self, max_rows: MaxRows) -> int:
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
