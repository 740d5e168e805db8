"""FSDP and tensor parallelism: which part of each weight a device holds, by its name and shape alone."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import PartitionSpec

from mlm.models.compute import DATA_AXIS, SHARD_AXIS, TENSOR_AXIS

AXES = DATA_AXIS, SHARD_AXIS, TENSOR_AXIS
BY_ROW = jax.P((DATA_AXIS, SHARD_AXIS))

# A branch's first matrices are cut by columns and its last by rows, so that one sum over the devices ends
# it (Shoeybi et al. 2019, section 3). Shards cut the other side. The first match counts.
_WIDENING = r"(attention\.(distance_)?(query|key|value)|ffn\.(up|gate))"
_ROLES: dict[str, tuple[str | None, ...]] = {
    rf"{_WIDENING}\.kernel": (SHARD_AXIS, TENSOR_AXIS),
    rf"{_WIDENING}\.bias": (TENSOR_AXIS,),
    r"(attention\.output|ffn\.down)\.kernel": (TENSOR_AXIS, SHARD_AXIS),
    r"(tokens|(masked_lm|generator|generate)\.output)\.embedding": (TENSOR_AXIS, SHARD_AXIS),
    r"kernel|embedding": (None, SHARD_AXIS),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes of the mesh's three axes."""

    data: int = 1  # Data parallelism: groups of devices that each hold the whole state.
    shards: int = 1  # FSDP: a weight is stored in so many shards, which are gathered for use.
    tensor: int = 1  # Tensor parallelism: so many devices have the same rows, and each uses part of a matrix.

    @property
    def devices(self) -> int:
        """The number of devices in the mesh."""
        return self.data * self.shards * self.tensor

    @property
    def rows(self) -> int:
        """The ways in which a batch is split."""
        return self.data * self.shards

    @property
    def map_axis(self) -> str | None:
        """The axis that `map_sharded` uses. With tensor parallelism none: XLA cannot move two at once."""
        if self.tensor > 1 or self.devices == 1:
            return None
        return SHARD_AXIS if self.shards > 1 else DATA_AXIS

    def stored(self, name: str, shape: Sequence[int]) -> PartitionSpec:
        """How a weight is cut between steps. An axis moves on from a side that it does not divide.

        >>> Layout(shards=2, tensor=4).stored("encoder.embeddings.tokens.embedding", (30_522, 768))
        P(None, ('tensor', 'shards'))
        """
        role, sizes = _role(name, shape), self._sizes()
        cuts: list[list[str]] = [[] for _ in shape]
        for axis in (TENSOR_AXIS, SHARD_AXIS):
            if axis not in role or sizes[axis] == 1:
                continue
            sides = sorted(range(-len(role), 0), key=lambda side: role[side] != axis)
            even = [s for s in sides if shape[s] % math.prod(sizes[a] for a in [*cuts[s], axis]) == 0]
            if even:
                cuts[even[0]].append(axis)
        return jax.P(*(tuple(axes) or None for axes in cuts)) if any(cuts) else jax.P()

    def share(self, name: str, shape: Sequence[int]) -> int:
        """How many of a weight's values one device stores."""
        axes = jax.tree.leaves(tuple(self.stored(name, shape)))
        return math.prod(shape) // math.prod(self._sizes()[axis] for axis in axes)

    def describe(self) -> str:
        """Names the axes that have more than one device.

        >>> Layout(data=4, tensor=2).describe()
        '4 data x 2 tensor'
        """
        return " x ".join(f"{size} {axis}" for axis, size in self._sizes().items() if size > 1)

    def _sizes(self) -> dict[str, int]:
        return dict(zip(AXES, dataclasses.astuple(self), strict=True))


def current_layout() -> Layout:
    """That of the active mesh, or one device's."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return Layout(*(sizes.get(axis, 1) for axis in AXES))


def gathered(name: str, weight: Array) -> Array:
    """A weight as it is used: its shards joined, and its gradient cut up again on the way back.

    Left to choose, the compiler would move activations instead wherever they are the smaller.
    """
    layout = current_layout()
    if layout.devices == layout.data:
        return weight
    used = [axis if axis == TENSOR_AXIS else None for axis in _role(name, weight.shape)]
    # One axis at a time: where both must move at once, the compiler puts the whole weight on every device.
    joined = dataclasses.replace(layout, shards=1).stored(name, weight.shape)
    for spec in dict.fromkeys([layout.stored(name, weight.shape), joined, jax.P(*used)]):
        weight = jax.lax.with_sharding_constraint(weight, spec)
    return weight


def by_row(x: Array) -> Array:
    """Keeps hidden states with their rows, and whole across the width."""
    layout = current_layout()
    return x if layout.devices == layout.data else jax.lax.with_sharding_constraint(x, BY_ROW)


def map_sharded(function: Callable[[Array], Array], stack: Array) -> Array:
    """Applies `function` to a stack of matrices, of which the devices each take some whole ones."""
    if (axis := current_layout().map_axis) is None:
        return function(stack)

    def as_copies(x: Array) -> Array:
        """Or the compiler would split the matrices that the stack is made of, too."""
        return jax.lax.with_sharding_constraint(x, jax.P()) if axis == DATA_AXIS else x

    result = function(jax.lax.with_sharding_constraint(as_copies(stack), jax.P(axis)))
    return as_copies(jax.lax.with_sharding_constraint(result, jax.P(axis)))


def is_stack(name: str) -> bool:
    """Whether the array of this name holds several layers, as `Blocks` stacks them."""
    return ":" in name


def _role(name: str, shape: Sequence[int]) -> tuple[str | None, ...]:
    """An axis for each of the last sides. Small arrays, such as norms and Adafactor's factors, have none."""
    role = next((role for pattern, role in _ROLES.items() if re.search(f"({pattern})$", name)), ())
    return role if len(role) + is_stack(name) == len(shape) else ()
