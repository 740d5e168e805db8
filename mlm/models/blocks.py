"""A stack's blocks, run one after another or as a loop, with their activations kept or computed again.

In a loop, the weights of like layers are one array, so that a program's size need not grow with depth. Such a
stack is named by a slice: `encoder.blocks.1:6:2.ffn.up.kernel` holds those of layers 1, 3 and 5.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.compute import Compute
from mlm.models.dropout import Dropout
from mlm.models.layout import by_row, gathered, is_stack

Layer = Callable[[int, Any, Array], Array]
"""Applies a block, given with its index, to hidden states. In a loop, the index is that of the first turn."""

_Carry = tuple[Array, Array | int]  # The hidden states, and the number of times that dropout has drawn.
_SLICE = re.compile(r"(\d+):(\d+):(\d+)")


class Blocks(nnx.Module):
    def __init__(
        self, blocks: Sequence[nnx.Module], compute: Compute, alike: range, period: int = 1, passes: int = 1
    ) -> None:
        """With `compute.scan`, the blocks `alike` loop, in the least `period` at which they repeat.

        Several `passes` through the same blocks count as further layers.
        """
        self._remat, self._distinct, self._passes = compute.remat, len(blocks), passes
        forms = [form_of(blocks[n]) for n in alike] if compute.scan else []
        while forms[period:] != forms[:-period]:
            period += 1
        turns = len(alike) // period if compute.scan else 0
        looped = alike[: turns * period if turns > 1 else 0]
        # A stage is one block, or the stacks that make up a loop's body.
        stages: list[tuple[range, ...]] = [(range(n, n + 1),) for n in range(len(blocks)) if n not in looped]
        if looped:
            stages.insert(looped.start, tuple(looped[n::period] for n in range(period)))
        self._stages = tuple(stages)
        for layers in self._groups():
            group = [blocks[n] for n in layers]
            stacked = jax.tree.map(lambda *x: jnp.stack(x), *group) if group[1:] else group[0]
            setattr(self, label(layers), stacked)

    def __len__(self) -> int:
        return self._passes * self._distinct

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index] % self._distinct
        layers = next(layers for layers in self._groups() if index in layers)
        block = getattr(self, label(layers))
        return jax.tree.map(lambda x: x[layers.index(index)], block) if len(layers) > 1 else block

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __call__(self, layer: Layer, x: Array, dropout: Dropout) -> Array:
        """`dropout` is the one that `layer` uses. Its count is carried along, so no draw depends on how."""
        return self.outputs(layer, x, dropout, of_all=False)[-1]

    def outputs(self, layer: Layer, x: Array, dropout: Dropout, *, of_all: bool = True) -> list[Array]:
        """Each block's, or only the last one's."""

        def apply(index: int, block: nnx.Module, carry: _Carry) -> _Carry:
            x, dropout.uses = carry
            return by_row(layer(index, jax.tree.map_with_path(_gathered, block), by_row(x))), dropout.uses

        def run(
            before: int, stage: tuple[range, ...], carry: _Carry, blocks: list[nnx.Module]
        ) -> tuple[_Carry, Any]:
            outputs = []
            for layers, block in zip(stage, blocks, strict=True):
                once = functools.partial(apply, before + layers.start)
                # A loop already keeps the compiler from merging the two computations.
                again = jax.checkpoint(once, prevent_cse=len(layers) == 1)
                carry = (again if self._remat else once)(block, carry)
                outputs += [carry[0]] * of_all
            return carry, outputs

        carry: _Carry = x, dropout.uses
        kept: list[Array] = []
        for before, stage in itertools.product(range(0, len(self), self._distinct), self._stages):
            turn = functools.partial(run, before, stage)
            blocks = [getattr(self, label(layers)) for layers in stage]
            if len(stage[0]) > 1:
                carry, stacks = jax.lax.scan(turn, carry, blocks)
                kept += [stack[n] for n in range(len(stage[0])) for stack in stacks]
            else:
                carry, outputs = turn(carry, blocks)
                kept += outputs
        x, dropout.uses = carry
        return kept or [x]

    def _groups(self) -> list[range]:
        return [layers for stage in self._stages for layers in stage]


def form_of(block: nnx.Module) -> Any:
    """All of a block but the values of its weights."""
    return jax.tree.structure(block), [x.shape for x in jax.tree.leaves(block)]


def _gathered(path: tuple[Any, ...], weight: Array) -> Array:
    return gathered(jax.tree_util.keystr(path[:-1], simple=True, separator="."), weight)  # Less `.value`.


def label(layers: range) -> str:
    """Names a stack by its slice, and a single layer by its number."""
    return f"{layers.start}:{layers.stop}:{layers.step}" if len(layers) > 1 else str(layers.start)


def members(name: str) -> list[str]:
    """The names of the weights in a stack. Any other weight is its own one member.

    >>> members("encoder.blocks.1:4:2.ffn_norm.scale")
    ['encoder.blocks.1.ffn_norm.scale', 'encoder.blocks.3.ffn_norm.scale']
    """
    found = _SLICE.search(name)
    return [name.replace(found[0], str(n)) for n in range(*map(int, found.groups()))] if found else [name]


def stack(weights: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
    """The arrays of these `names`: each as it is in `weights`, or else stacked from its members there."""
    return {n: weights[n] if n in weights else jnp.stack([weights[m] for m in members(n)]) for n in names}


def unstack(weights: Mapping[str, Array]) -> dict[str, Array]:
    """The inverse of `stack`: each layer's weights under their own names."""
    apart: dict[str, Array] = {}
    for name, array in weights.items():
        apart.update(zip(members(name), jnp.unstack(array) if is_stack(name) else [array], strict=True))
    return apart
