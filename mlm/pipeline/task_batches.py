"""Batches of a task's examples, packed into one shape with little padding."""

import functools
from collections.abc import Sequence

import numpy as np

from mlm.pipeline.batches import Batches
from mlm.pipeline.items import Item, Shape, lay_out, shape_needed, spread
from mlm.pipeline.packing import Rows

_TRIAL_BATCHES = 12
_TRIAL_LENGTHS = 12
_SLOT_COST = 0.5  # Beside a token's.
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
        self.shape = self._choose_shape(lengths, width)
        self.real_share = sizes.sum() / (self._steps_per_epoch * self.shape.rows * self.shape.length)

    def __getitem__(self, step: int) -> Rows:
        epoch, place = divmod(step, self._steps_per_epoch)
        items = self._items(self._epoch(epoch)[:, place])
        arrangement = spread([len(item.tokens) for item in items], self.shape.length, self.shape.rows)
        needed = shape_needed(items, arrangement, self.shape.length)
        shape = self.shape
        if any(size > usual for size, usual in zip(needed, shape, strict=True)):
            # Rare, and worth one more compilation only if it settles the matter.
            rows, slots, written = (max(needed[axis], -(-3 * shape[axis] // 2)) for axis in (0, 2, 3))
            shape = Shape(rows, shape.length, slots, written)
        rows = -(-shape.rows // self.row_multiple) * self.row_multiple
        return lay_out(items, arrangement, shape._replace(rows=rows), self._pad_id)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch + 1]).permuted(self._strata, axis=1)

    def _items(self, numbers: np.ndarray) -> list[Item]:
        return [item for number in numbers.tolist() if number != _ABSENT for item in self._examples[number]]

    def _choose_shape(self, lengths: range, width: int) -> Shape:
        """One that holds the longest example of every stratum at once, and some ordinary batches."""
        trials = [self._items(each) for each in (self._strata[:, -1], *self._epoch(0).T[:_TRIAL_BATCHES])]
        longest = max(len(item.tokens) for example in self._examples for item in example)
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

        def cost(shape: Shape) -> float:
            # Attention adds to each token's cost in proportion to the row, whatever that holds.
            return shape.rows * (shape.length * (1 + shape.length / (4 * width)) + _SLOT_COST * shape.slots)

        return min(map(shape_at, fitting[:: -(-len(fitting) // _TRIAL_LENGTHS)]), key=cost)
