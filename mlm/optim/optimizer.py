"""The optimiser, whole: from gradients to the changes of the weights."""

import collections
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from mlm.config import Config
from mlm.errors import UserError
from mlm.models.blocks import members, stack, unstack
from mlm.models.compute import EXACT, Compute
from mlm.models.model import TOKEN_TABLE, Weights, followed_tables
from mlm.optim.muon import with_muon
from mlm.plugins import SHIPPED, call_plugin, find_plugin

Optimizer: TypeAlias = optax.GradientTransformation


def make_optimizer(config: Config, layers: int, learning_rate: Any, compute: Compute = EXACT) -> Any:
    """Builds the chain for one step's `learning_rate`, which is traced: one program serves any schedule."""
    kind = config.optimizer.kind
    is_shipped = kind in SHIPPED["optimizer.kind"]
    # Ours are linear in the rate, so it joins each layer's factor, and an update is rounded only once.
    inner_rate, outer_rate = (1.0, learning_rate) if is_shipped else (learning_rate, 1.0)
    make = find_plugin("optimizer.kind", kind)
    optimizer = call_plugin(make, lambda count: inner_rate, config=config, compute=compute)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise UserError(f"optimizer.kind={kind} must return an optax.GradientTransformation.")
    chain = optax.chain(
        _clip_by_global_norm(config.optimizer.clip) if config.optimizer.clip else optax.identity(),
        (vmap_layers if is_shipped else on_unstacked)(_disentangled(optimizer)),
        _scale_by_layer(outer_rate, layers, config),
    )

    # Only the middle link has a state, and checkpoints hold that alone.
    def update(gradients: Any, state: Any, weights: Any = None, **known: Any) -> tuple[Any, Any]:
        updates, states = chain.update(gradients, ((), state, ()), weights, **known)
        return updates, states[1]

    return Optimizer(lambda weights: chain.init(weights)[1], update)


def adamw(schedule: optax.Schedule, config: Config) -> Optimizer:
    """AdamW (Loshchilov and Hutter 2019), with the settings under `optimizer`."""
    settings = config.optimizer
    return optax.chain(
        optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon),
        optax.add_decayed_weights(settings.weight_decay, decays),
        optax.scale(-schedule(0)),
    )


def adafactor(schedule: optax.Schedule, config: Config) -> Optimizer:
    """Adafactor with Optax's defaults, which are T5's, and weight decay that follows the rate."""
    rate, decay = schedule(0), config.optimizer.weight_decay

    def relative(update: Any, weight: Any) -> Any:
        """Optax's own can be differentiated, for which it copies each weight and reads it twice."""
        return update * jnp.maximum(jnp.sqrt(jnp.square(weight).mean()), 1e-3)

    return optax.chain(
        optax.scale_by_factored_rms(),
        optax.clip_by_block_rms(1.0),
        optax.scale(rate),
        optax.stateless_with_tree_map(relative),
        *([optax.add_decayed_weights(rate * decay, decays)] if decay else []),
        optax.scale(-1),
    )


def muon(schedule: optax.Schedule, config: Config, compute: Compute = EXACT) -> Optimizer:
    """Muon for the matrices, and AdamW for tables, biases and norm scales."""
    return with_muon(adamw(schedule, config), schedule(0), config.optimizer, compute)


def decays(weights: Weights) -> dict[str, bool]:
    """Masks weight decay: matrices and tables decay, and biases and norm scales do not."""
    return {name: name.rpartition(".")[2] in ("kernel", "embedding") for name in weights}


def rate_factors(names: Iterable[str], layers: int, config: Config) -> dict[str, float]:
    """Gives each weight's share of the learning rate.

    The rate falls by `layer_decay` for each layer down, counted as in ELECTRA's code (Clark et al. 2020).

    >>> names = ["heads.tag.bias", "encoder.blocks.1.ffn.up.kernel", "encoder.embeddings.tokens.embedding"]
    >>> config = Config({"train": {"layer_decay": 0.5, "embedding_rate_factor": 1}, "start": {"gain": 1}})
    >>> list(rate_factors(names, 2, config).values())
    [1.0, 0.25, 0.0625]
    """

    def factor(name: str) -> float:
        is_below = name.startswith("encoder.") and not name.startswith("encoder.final_norm.")
        block = re.match(r"encoder\.blocks\.(\d+)", name)
        depth = layers + 1 - int(block[1]) if block else layers + 2 if is_below else 0
        own = config.train.embedding_rate_factor / config.start.gain if name.endswith(TOKEN_TABLE) else 1
        return config.train.layer_decay**depth * own

    return {name: factor(name) for name in names}


def _clip_by_global_norm(limit: float) -> Optimizer:
    """Optax's own cannot be given a `norm` that is known already, and rounds differently."""

    def update(updates: Any, state: Any, params: Any = None, **known: Any) -> tuple[Any, Any]:
        norm = known["norm"] if known else optax.tree.norm(updates)
        return optax.tree.scale(jnp.minimum(1, limit / norm), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _scale_by_layer(rate: ArrayLike, layers: int, config: Config) -> Optimizer:
    def scale(name: str, update: Any) -> Any:
        factors = np.array(list(rate_factors(members(name), layers, config).values()), np.float32)
        return rate * factors.reshape([-1, *[1] * update.ndim][: update.ndim]) * update

    return optax.stateless(lambda updates, _: {name: scale(name, x) for name, x in updates.items()})


def _disentangled(inner: Optimizer) -> Optimizer:
    """Gradient-disentangled sharing (He et al. 2023, section 3.3), where a generator has tables of its own.

    The discriminator's table is the generator's plus a difference that detection alone trains. The weights
    hold the sum, so that they load as any model's do, and the optimiser is shown the difference.
    """

    def shown(weights: Any) -> Weights:
        followed = followed_tables(weights).items()
        return weights | {table: weights[table] - weights[leader] for table, leader in followed}

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        updates: Any
        updates, state = inner.update(gradients, state, shown(weights))
        followed = followed_tables(weights).items()
        return updates | {table: updates[table] + updates[leader] for table, leader in followed}, state

    return Optimizer(lambda weights: inner.init(shown(weights)), update)


def unstacked(tree: Any) -> Any:
    """Splits every stack of weights or moments in `tree`, as `compute.scan` makes them, into its layers."""
    return jax.tree.map(lambda x: unstack(x) if _has_stacks(x) else x, tree, is_leaf=_has_stacks)


def restacked(tree: Any, like: Any) -> Any:
    """Undoes `unstacked(like)`."""
    return jax.tree.map(lambda to, x: stack(x, to) if _has_stacks(to) else x, like, tree, is_leaf=_has_stacks)


def on_unstacked(optimizer: Optimizer) -> Optimizer:
    """Shows `optimizer` the weights as they are without scan, as one that takes norms over them all needs."""

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        updates: Any
        updates, state = optimizer.update(unstack(gradients), state, unstack(weights))
        return stack(updates, gradients), state

    return Optimizer(lambda weights: optimizer.init(unstacked(weights)), update)


def vmap_layers(optimizer: Optimizer) -> Optimizer:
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

    return Optimizer(lambda weights: on_groups(optimizer.init, weights, weights), update)


def _is_named(x: Any) -> bool:
    return isinstance(x, dict)


def _has_stacks(x: Any) -> bool:
    return _is_named(x) and any(len(members(str(name))) > 1 for name in x)


def _only(names: list[str], tree: Any) -> Any:
    def narrowed(x: Any) -> Any:
        return {name: x[name] for name in names if name in x} if _is_named(x) else x

    return jax.tree.map(narrowed, tree, is_leaf=_is_named)


def _join(*parts: Any) -> Any:
    """What has no name, such as the count of steps, is taken from the weights that are not stacked."""
    return {name: x for part in parts for name, x in part.items()} if _is_named(parts[0]) else parts[0]
