"""Batches of a task's examples, packed into one or two shapes with little padding."""

import functools
from collections.abc import Sequence

import numpy as np

from mlm.pipeline.batches import Batches
from mlm.pipeline.items import Item, Shape, lay_out, shape_needed, spread
from mlm.pipeline.packing import Rows

_TRIAL_BATCHES = 12
_TRIAL_LENGTHS = 12
_SLOT_COST = 0.5  # Beside a token's.
_RARE_BATCHES = 0.05  # The share that may outgrow the usual shape.
_WORTH_COMPILING = 1.4  # How much dearer one shape must be, for a second to pay.
_ABSENT = -1


class TaskBatches(Batches):
    """An epoch has each example once, and a batch has one from each of `batch` strata of like length.

    So all batches hold about as many tokens, and fit the same rows however their examples vary.
    """

    def __init__(
        self,
        examples: Sequence[Sequence[Item]],
        batch: int,
        seed: int,
        *,
        pad_id: int,
        lengths: range,
        width: int,
    ) -> None:
        """Rows get whichever of `lengths` costs a model of this `width` least."""
        self._examples, self._seed, self._pad_id = examples, seed, pad_id
        self.row_multiple = 1
        """Rows of padding bring their number to a multiple of it, so that no draw depends on the devices."""
        self._steps_per_epoch = -(-len(examples) // batch)
        self.rows_per_epoch = self._steps_per_epoch * batch
        sizes = np.array([sum(len(item.tokens) for item in example) for example in examples])
        by_size = np.lexsort((np.random.default_rng(seed).random(len(sizes)), sizes))
        absent = np.full(self.rows_per_epoch - len(examples), _ABSENT)
        self._strata = np.concatenate([absent, by_size]).reshape(batch, -1)
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        longest = np.array([max(len(item.tokens) for item in example) for example in examples])
        self.shape = self._choose_shape(self._strata, int(longest.max()), lengths, width)
        """It holds any batch."""
        self.usual_shape = self.shape
        """A cheaper one for most batches, where a few examples are far longer than the rest."""
        common = int(np.quantile(longest, 1 - _RARE_BATCHES / batch, method="higher"))
        without_rare = np.where(longest[self._strata] > common, _ABSENT, self._strata)
        cheaper = self._choose_shape(without_rare, common, lengths, width)
        if _WORTH_COMPILING * _cost(cheaper, width) < _cost(self.shape, width):
            self.usual_shape = cheaper
        rows, length, *_ = self.usual_shape
        self.real_share = min(1, sizes.sum() / (self._steps_per_epoch * rows * length))

    def __getitem__(self, step: int) -> Rows:
        epoch, place = divmod(step, self._steps_per_epoch)
        return self._rows(self._epoch(epoch)[:, place], [self.usual_shape, self.shape])

    def largest(self) -> Rows:
        """The batch that needs the most memory."""
        return self._rows(self._strata[:, -1], [self.shape])

    def _rows(self, numbers: np.ndarray, shapes: list[Shape]) -> Rows:
        items = self._items(numbers)
        sizes = [len(item.tokens) for item in items]
        for shape in (shape for shape in shapes if shape.length >= max(sizes)):
            arrangement = spread(sizes, shape.length, shape.rows)
            needed = shape_needed(items, arrangement, shape.length)
            if all(size <= room for size, room in zip(needed, shape, strict=True)):
                break
        else:  # Hardly ever, and worth one more compilation only if that settles the matter.
            rows, slots, written = (max(needed[axis], -(-3 * shape[axis] // 2)) for axis in (0, 2, 3))
            shape = Shape(rows, shape.length, slots, written)
        rows = -(-shape.rows // self.row_multiple) * self.row_multiple
        return lay_out(items, arrangement, shape._replace(rows=rows), self._pad_id)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch + 1]).permuted(self._strata, axis=1)

    def _items(self, numbers: np.ndarray) -> list[Item]:
        return [item for number in numbers.tolist() if number != _ABSENT for item in self._examples[number]]

    def _choose_shape(self, strata: np.ndarray, longest: int, lengths: range, width: int) -> Shape:
        """One that holds the largest example of every stratum at once, and some other batches."""
        present = [stratum[stratum != _ABSENT] for stratum in strata]
        trials = [
            self._items(np.array([each[round(place * (len(each) - 1))] for each in present if len(each)]))
            for place in np.linspace(0, 1, _TRIAL_BATCHES)
        ]
        fitting = [length for length in lengths if longest <= length <= max(3 * longest, 64)] or [longest]

        def shape_at(length: int) -> Shape:
            sizes = [[len(item.tokens) for item in items] for items in trials]
            rows = max(len(spread(each, length)) for each in sizes)
            needs = [
                shape_needed(items, spread(each, length, rows), length)
                for items, each in zip(trials, sizes, strict=True)
            ]
            rows, _, slots, written = np.max(needs, axis=0).tolist()
            return Shape(rows, length, slots + 1 + slots // 8, -(-written // 6) * 8)

        shapes = map(shape_at, fitting[:: -(-len(fitting) // _TRIAL_LENGTHS)])
        return min(shapes, key=lambda shape: _cost(shape, width))


def _cost(shape: Shape, width: int) -> float:
    """Attention adds to each token's cost in proportion to the row, whatever that holds."""
    return shape.rows * (shape.length * (1 + shape.length / (4 * width)) + _SLOT_COST * shape.slots)
