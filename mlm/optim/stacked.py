"""The optimiser and its state under `compute.scan`, where like layers' weights are stacked."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from mlm.models.model import Weights
from mlm.models.stacking import members


def map_by_name(function: Callable[[Weights], Any], tree: Any) -> Any:
    """Applies `function` to each dictionary of arrays in a state: the weights, and each kind of moment."""
    return jax.tree.map(lambda x: function(x) if _is_named(x) else x, tree, is_leaf=_is_named)


def layer_by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Treats each layer of a stack as a weight of its own: Adafactor takes means over whole weights."""

    def on_groups(function: Callable[..., Any], names: Iterable[str], *arguments: Any) -> Any:
        by_height = collections.defaultdict(list)
        for name in names:
            by_height[len(members(name))].append(name)
        axes = jax.tree.map(lambda x: 0 if _is_named(x) else None, arguments, is_leaf=_is_named)
        results = [
            (jax.vmap(function, axes) if height > 1 else function)(*_only(group, arguments))
            for height, group in sorted(by_height.items())
        ]
        return jax.tree.map(_join, *results, is_leaf=_is_named)

    def init(weights: Any) -> Any:
        return on_groups(optimizer.init, weights, weights)

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        return on_groups(optimizer.update, gradients, gradients, state, weights)

    return optax.GradientTransformation(init, update)


def _is_named(x: Any) -> bool:
    return isinstance(x, dict)


def _only(names: list[str], tree: Any) -> Any:
    return map_by_name(lambda arrays: {name: arrays[name] for name in names if name in arrays}, tree)


def _join(*parts: Any) -> Any:
    """What has no name, such as the count of steps, is taken from the weights that are not stacked."""
    return {name: x for part in parts for name, x in part.items()} if _is_named(parts[0]) else parts[0]
