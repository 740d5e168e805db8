"""Which rows make up each batch."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from mlm.errors import UserError
from mlm.pipeline.packing import PackedRows, Rows, runs_of

MAX_HELD_OUT = 0.05
MIN_HELD_OUT_TOKENS = 1_000  # About 150 of them are predicted.
HELD_OUT_STRETCHES = 16

Places = Callable[[int], np.ndarray]
"""From the number of rows in a batch to the places, in order, of those that are wanted: a host's own."""


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    """One source's rows less those `held_out`, which are sorted, and the `share` of a batch that they get."""

    rows: PackedRows
    held_out: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    share: float = 1.0

    def __len__(self) -> int:
        return len(self.rows) - len(self.held_out)

    def indices(self, kept: np.ndarray) -> np.ndarray:
        """Turns numbers among the kept rows into numbers among all."""
        return kept + np.searchsorted(self.held_out - np.arange(len(self.held_out)), kept, side="right")


class Batches:
    """`batches[step]` is a pure function of the seed and the step. A subclass defines that, or `part`."""

    def __getitem__(self, step: int) -> Rows:
        return self.part(step, np.arange)

    def part(self, step: int, places: Places) -> Rows:
        """Some rows of `self[step]`. A subclass for which rows are costly makes only those."""
        return {name: array[places(len(array))] for name, array in self[step].items()}

    def prefetch(self, start: int, stop: int, places: Places = np.arange) -> Generator[Rows, None, None]:
        """The batches of steps `start` to `stop - 1`, made a few ahead on a thread that closing ends."""
        import grain

        ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
        dataset = grain.MapDataset.range(start, stop).map(lambda step: self.part(step, places))
        with contextlib.closing(iter(dataset.to_iter_dataset(ahead))) as batches:
            yield from batches


class TrainingBatches(Batches):
    """Sources take turns by their shares. Each is shuffled as a whole, anew for each of its own epochs."""

    def __init__(
        self, sources: Sequence[TrainingRows], batch: int, seed: int, filler: int = 0, version: int = 2
    ) -> None:
        """`filler` rows of padding follow each batch, where devices need their number rounded up.

        `version` is `data.version`.
        """
        import grain  # Half a second, which evaluation alone need not pay.

        self.sources, self._batch, self._seed, self._filler = sources, batch, seed, filler
        self.rows_per_epoch = sum(map(len, sources))
        self._firsts = np.cumsum([0, *map(len, sources)])
        # Grain adds the epoch to a seed, so those of other runs and sources must lie far away.
        seeds = np.random.SeedSequence(seed).generate_state(len(sources)).tolist()
        if version == 1:
            seeds = [seed + number for number in range(len(sources))]
        self._orders = [
            grain.MapDataset.range(first, first + len(source)).shuffle(seed=own).repeat()
            for first, source, own in zip(self._firsts.tolist(), sources, seeds, strict=False)
        ]
        self._order = grain.MapDataset.mix(self._orders, [source.share for source in sources])

    def after(self, steps: int, shares: Sequence[float]) -> "TrainingBatches":
        """Batches of other `shares`, in which each source goes on from where so many `steps` leave it."""
        import grain

        later, rows = copy.copy(self), steps * self._batch
        drawn = [math.ceil(source.share * rows) for source in self.sources]
        rests = [order[count:] for order, count in zip(self._orders, drawn, strict=True)]
        later._order = grain.MapDataset.mix(rests, list(shares))
        return later

    def indices(self, step: int, places: np.ndarray | slice = slice(None)) -> dict[int, np.ndarray]:
        """The step's rows, by the number of each source that has some in it."""
        turns = np.arange(step * self._batch, (step + 1) * self._batch)
        if len(self.sources) == 1:
            drawn = self._draw(turns[places])
        else:  # A batch has each source's rows together, so a row's place depends on all the draws.
            drawn = self._draw(turns)
            drawn = drawn[np.argsort(self._owners(drawn), kind="stable")][places]
        owners = self._owners(drawn)
        return {
            owner: self.sources[owner].indices(drawn[owners == owner] - self._firsts[owner])
            for owner in np.unique(owners).tolist()
        }

    def part(self, step: int, places: Places) -> Rows:
        seed, wanted = (self._seed, step + 1), places(self._batch + self._filler)
        indices, filler = self.indices(step, wanted[wanted < self._batch]), int((wanted >= self._batch).sum())
        parts = [self.sources[owner].rows.take(rows, seed) for owner, rows in indices.items()]
        parts += [self.sources[0].rows.take([-1] * filler)] if filler else []
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _draw(self, turns: np.ndarray) -> np.ndarray:
        return np.array([self._order[turn] for turn in turns.tolist()], int)

    def _owners(self, drawn: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._firsts, drawn, side="right") - 1


@dataclasses.dataclass(frozen=True)
class TwoPhases(Batches):
    """The `first` batches before step `switch`, and then the `second` from their beginning."""

    first: Batches
    switch: int
    second: Batches

    def part(self, step: int, places: Places) -> Rows:
        if step < self.switch:
            return self.first.part(step, places)
        return self.second.part(step - self.switch, places)


def held_out_documents(rows: PackedRows, tokens: int) -> np.ndarray:
    """Whole documents of about so many `tokens`, in a few evenly spaced runs, which fill rows.

    They are at most `MAX_HELD_OUT` of the text. Where documents are too long for that, it is the shortest
    that is worth measuring on, and none if there is only one.
    """
    offsets = np.asarray(rows.store.offsets)
    count, room = len(offsets) - 1, int(MAX_HELD_OUT * offsets[-1])
    if count == 1:
        return np.zeros(0, int)
    wanted = min(tokens, room)
    number = min(max(1, wanted // rows.length), HELD_OUT_STRETCHES)
    firsts = np.unique((2 * np.arange(number) + 1) * count // (2 * number))
    stops = np.searchsorted(offsets, offsets[firsts] + wanted // number, side="right") - 1
    stops = np.clip(stops, firsts + 1, [*firsts[1:], count])
    runs = []
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        if (size := offsets[stop] - offsets[first]) <= room:
            runs.append(np.arange(first, stop))
            room -= size
    if runs and int(MAX_HELD_OUT * offsets[-1]) - room >= min(wanted // 2, MIN_HELD_OUT_TOKENS):
        return np.concatenate(runs)
    sizes = np.diff(offsets)
    worthy = np.flatnonzero((sizes >= min(wanted, MIN_HELD_OUT_TOKENS)) & (2 * sizes <= offsets[-1]))
    if len(worthy):
        return worthy[[sizes[worthy].argmin()]]
    return np.concatenate(runs) if runs else sizes.argmin(keepdims=True)


@dataclasses.dataclass(frozen=True)
class EvaluationRows:
    """The rows that a model is evaluated on."""

    rows: PackedRows
    indices: np.ndarray

    @classmethod
    def spread_over(cls, rows: PackedRows, tokens: int | None = None) -> "EvaluationRows":
        """All of `rows`, or evenly spaced ones that hold about so many `tokens`."""
        count = len(rows) if tokens is None else min(len(rows), -(-tokens // rows.length))
        return cls(rows, np.arange(count) * len(rows) // count)

    @classmethod
    def of_documents(cls, rows: PackedRows, documents: np.ndarray, tokens: int) -> "EvaluationRows":
        """The rows of those `documents` alone; evenly spaced ones if they hold far more than `tokens`."""
        indices = rows.touching(documents)
        # Each run begins and ends in a row that is only partly its own.
        count = min(len(indices), -(-tokens // rows.length) + 2 * len(runs_of(documents)))
        return cls(rows.only(documents).split(indices)[1], indices[np.arange(count) * len(indices) // count])

    @property
    def tokens(self) -> int:
        """How many tokens of text they hold."""
        return sum(part.stop - part.start for row in self.indices.tolist() for part in self.rows.parts(row))

    @classmethod
    def held_out_of(cls, rows: PackedRows, tokens: int) -> "EvaluationRows":
        """About so many `tokens` to keep from training, in a few stretches that cut through documents."""
        if len(rows) < 2:
            raise UserError(
                f"data.train has {len(rows.store.tokens):,} tokens, which fill one row of {rows.length}: too "
                "few to hold some out. Add text, or name held-out text with --config.data.valid=FILE."
            )
        count = max(1, min(-(-tokens // rows.length), int(len(rows) * MAX_HELD_OUT)))
        stretches = np.array_split(np.arange(count), min(count, HELD_OUT_STRETCHES))
        spacing = len(rows) // len(stretches)
        middles = (spacing * number + spacing // 2 for number in range(len(stretches)))
        indices = np.concatenate([at + s - s[0] for at, s in zip(middles, stretches, strict=True)])
        return cls(rows.split(indices)[1], indices)

    def batches(
        self, batch: int, places: np.ndarray | slice = slice(None)
    ) -> Iterator[tuple[np.ndarray, Rows]]:
        """Each row once, with its index; or those at `places` of each batch. Padding fills the last one."""
        for start in range(0, len(self.indices), batch):
            indices = np.full(batch, -1, np.int64)
            present = self.indices[start : start + batch]
            indices[: len(present)] = present
            # The indices only seed masks, so it does no harm if those of a vast corpus wrap.
            yield indices[places].astype(np.int32), self.rows.take(indices[places])
