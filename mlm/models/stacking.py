"""Weights of like layers in one array, so that a program's size need not grow with the model's depth.

A stack is named by a slice: `encoder.blocks.1:6:2.ffn.up.kernel` holds those of layers 1, 3 and 5.
"""

import re
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax import Array

_SLICE = re.compile(r"(\d+):(\d+):(\d+)")


def label(layers: range) -> str:
    """Names a stack by its slice, and a single layer by its number."""
    return f"{layers.start}:{layers.stop}:{layers.step}" if len(layers) > 1 else str(layers.start)


def is_stack(name: str) -> bool:
    """Whether the array of this name holds several layers."""
    return ":" in name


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
