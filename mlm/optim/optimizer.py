"""The optimisers and their schedule."""

import math
import re
from collections.abc import Iterable
from typing import Any

import optax

from mlm.config import Config, is_task
from mlm.errors import UserError
from mlm.models.compute import EXACT, Compute
from mlm.models.model import TOKEN_TABLE, Weights, followed_tables
from mlm.optim.muon import muon

LEVEL_STEPS = 10_000  # T5 holds its rate this long before the inverse square root begins.


def make_optimizer(settings: Config, compute: Compute = EXACT) -> optax.GradientTransformation:
    """An optimiser at a rate of 1. The step scales its updates, so one program serves any schedule."""
    decay = settings.weight_decay
    if settings.kind == "adafactor":
        # Optax's defaults are T5's.
        return _disentangled(optax.adafactor(1.0, weight_decay_rate=decay or None, weight_decay_mask=decays))
    betas = settings.beta1, settings.beta2
    adamw = optax.adamw(1.0, *betas, eps=settings.epsilon, weight_decay=decay, mask=decays)
    if settings.kind == "muon":
        options = {"momentum": settings.momentum, "iterations": settings.iterations}
        return _disentangled(muon(adamw, **options, decay=decay, compute=compute))
    if settings.kind != "adamw":
        raise UserError(
            f"optimizer.kind={settings.kind} is no optimiser; choose from adamw, adafactor, muon."
        )
    return _disentangled(adamw)


def decays(weights: Weights) -> dict[str, bool]:
    """Matrices and tables decay; biases and norm scales do not. The role decides, never the rank."""
    return {name: name.rpartition(".")[2] in ("kernel", "embedding") for name in weights}


def rate_factors(names: Iterable[str], layers: int, config: Config) -> dict[str, float]:
    """The share of the learning rate for each weight that is trained.

    The rate falls by `layer_decay` for each layer down, counted as in ELECTRA's code (Clark et al. 2020).

    >>> names = ["heads.tag.bias", "encoder.blocks.1.ffn.up.kernel", "encoder.embeddings.tokens.embedding"]
    >>> config = Config({"objective": "tag", "train": {"layer_decay": 0.5, "freeze_body": False}})
    >>> config.start = {"gain": 1}
    >>> list(rate_factors(names, 2, config).values())
    [1.0, 0.25, 0.0625]
    """

    def depth(name: str) -> int:
        if block := re.match(r"encoder\.blocks\.(\d+)", name):
            return layers + 1 - int(block[1])
        is_below = name.startswith("encoder.") and not name.startswith("encoder.final_norm.")
        return layers + 2 if is_below else 0

    writes = config.objective == "text_to_text" or not is_task(config)
    trained = ("heads.",) if config.train.freeze_body else ("heads.", "encoder.", *["decoder."] * writes)
    return {
        name: config.train.layer_decay ** depth(name)
        / (config.start.gain if name.endswith(TOKEN_TABLE) else 1)
        for name in names
        if name.startswith(trained)
    }


def _disentangled(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Gradient-disentangled sharing (He et al. 2023, section 3.3), where a generator has tables of its own.

    The discriminator's table is the generator's plus a difference that detection alone trains. The weights
    hold the sum, so that they load as any model's do, and the optimiser is shown the difference.
    """

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        followed = followed_tables(weights).items()
        differences = {table: weights[table] - weights[leader] for table, leader in followed}
        updates: Any
        updates, state = inner.update(gradients, state, weights | differences)
        return updates | {table: updates[table] + updates[leader] for table, leader in followed}, state

    return optax.GradientTransformation(inner.init, update)


def learning_rate(step: int, steps: int, settings: Config, start: int = 0) -> float:
    """The rate of update number `step`, counted from 0: linearly up, level, and down to the end.

    `settings.warmup` and `settings.decay` are shares of the run. No update has a rate of zero.

    >>> settings = Config({"learning_rate": 1.0, "warmup": 0.25, "decay": 0.5, "decay_shape": "linear"})
    >>> [learning_rate(step, 8, settings) for step in range(8)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    rising = round(settings.warmup * (steps - start))
    falling = min(round(settings.decay * (steps - start)), steps - start - rising)
    fallen = max(0, 1 - (steps - step) / falling) if falling else 0
    left = {
        "linear": 1 - fallen,
        "sqrt": 1 - math.sqrt(fallen),
        "inverse_sqrt": math.sqrt(LEVEL_STEPS / max(step, LEVEL_STEPS)),
    }[settings.decay_shape]
    return float(settings.learning_rate * min(left, (step - start + 1) / rising if rising else 1))
