"""The optimiser and its state under `compute.scan`, where like layers' weights are stacked."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from mlm.models.stacking import members, stack, unstack


def unstacked(tree: Any) -> Any:
    """Splits every stack of weights or moments in `tree` into its layers."""
    return jax.tree.map(lambda x: unstack(x) if _has_stacks(x) else x, tree, is_leaf=_has_stacks)


def restacked(tree: Any, like: Any) -> Any:
    """Undoes `unstacked(like)`."""
    return jax.tree.map(lambda to, x: stack(x, to) if _has_stacks(to) else x, like, tree, is_leaf=_has_stacks)


def on_unstacked(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows `optimizer` the weights as they are without scan, as one that takes norms over them all needs."""

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        updates: Any
        updates, state = optimizer.update(unstack(gradients), state, unstack(weights))
        return stack(updates, gradients), state

    return optax.GradientTransformation(lambda weights: optimizer.init(unstacked(weights)), update)


def vmap_layers(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Maps an optimiser that treats each weight apart over a stack's layers, so the program stays small."""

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

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        return on_groups(optimizer.update, gradients, gradients, state, weights)

    return optax.GradientTransformation(lambda weights: on_groups(optimizer.init, weights, weights), update)


def _is_named(x: Any) -> bool:
    return isinstance(x, dict)


def _has_stacks(x: Any) -> bool:
    return _is_named(x) and any(len(members(str(name))) > 1 for name in x)


def _only(names: list[str], tree: Any) -> Any:
    return jax.tree.map(
        lambda x: {name: x[name] for name in names if name in x} if _is_named(x) else x,
        tree,
        is_leaf=_is_named,
    )


def _join(*parts: Any) -> Any:
    """What has no name, such as the count of steps, is taken from the weights that are not stacked."""
    return {name: x for part in parts for name, x in part.items()} if _is_named(parts[0]) else parts[0]
