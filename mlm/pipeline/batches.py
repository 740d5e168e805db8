"""Which rows make up each batch."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator

import numpy as np

from mlm.errors import UserError
from mlm.pipeline.packing import PackedRows, Rows

MOST_HELD_OUT = 0.05
HELD_OUT_STRETCHES = 16


class TrainingBatches:
    """`batches[step]` is a pure function of the seed and the step. Each epoch is a new global shuffle."""

    def __init__(self, rows: PackedRows, batch: int, seed: int, held_out: np.ndarray | None = None) -> None:
        import grain  # Half a second, which evaluation alone need not pay.

        held_out = np.zeros(0, int) if held_out is None else held_out
        self._rows, self._batch = rows, batch
        self._kept_before = held_out - np.arange(len(held_out))
        self.rows_per_epoch = len(rows) - len(held_out)
        self._order = grain.MapDataset.range(self.rows_per_epoch).shuffle(seed=seed).repeat()

    def indices(self, step: int) -> np.ndarray:
        kept = np.array([self._order[i] for i in range(step * self._batch, (step + 1) * self._batch)])
        return kept + np.searchsorted(self._kept_before, kept, side="right")

    def __getitem__(self, step: int) -> Rows:
        return self._rows.take(self.indices(step))

    def prefetch(self, start: int, stop: int) -> Generator[Rows, None, None]:
        """The batches of steps `start` to `stop - 1`, made a few ahead on a thread that closing ends."""
        import grain

        ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
        dataset = grain.MapDataset.range(start, stop).map(self.__getitem__).to_iter_dataset(ahead)
        with contextlib.closing(iter(dataset)) as batches:
            yield from batches


@dataclasses.dataclass(frozen=True)
class EvaluationRows:
    rows: PackedRows
    indices: np.ndarray

    @classmethod
    def spread_over(cls, rows: PackedRows, tokens: int | None = None) -> "EvaluationRows":
        """All of `rows`, or evenly spaced ones that hold about so many `tokens`."""
        count = len(rows) if tokens is None else min(len(rows), -(-tokens // rows.length))
        return cls(rows, np.arange(count) * len(rows) // count)

    @classmethod
    def held_out_of(cls, rows: PackedRows, tokens: int) -> "EvaluationRows":
        """About so many `tokens` to keep from training, in a few stretches so that few documents are cut."""
        if len(rows) < 2:
            raise UserError(
                f"data.train has {len(rows.store.tokens):,} tokens, which fill one row of {rows.length}: too "
                "few to hold some out. Add text, or name held-out text with --config.data.valid=FILE."
            )
        count = max(1, min(-(-tokens // rows.length), int(len(rows) * MOST_HELD_OUT)))
        stretches = np.array_split(np.arange(count), min(count, HELD_OUT_STRETCHES))
        spacing = len(rows) // len(stretches)
        middles = (spacing * number + spacing // 2 for number in range(len(stretches)))
        return cls(rows, np.concatenate([at + s - s[0] for at, s in zip(middles, stretches, strict=True)]))

    def batches(self, batch: int) -> Iterator[tuple[np.ndarray, Rows]]:
        """Each row once, with its index. Rows of padding fill the last batch."""
        for start in range(0, len(self.indices), batch):
            indices = np.full(batch, -1, np.int32)
            present = self.indices[start : start + batch]
            indices[: len(present)] = present
            yield indices, self.rows.take(indices)
