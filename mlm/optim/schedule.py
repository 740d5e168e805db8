"""The learning rate of each step, worked out on the host."""

import math

from mlm.config import Config
from mlm.errors import UserError
from mlm.plugins import find_plugin

LEVEL_STEPS = 10_000  # T5 holds its rate this long before the inverse square root begins.


def learning_rate(step: int, steps: int, settings: Config, start: int = 0) -> float:
    """Gives the rate of update number `step`, counted from 0: a linear warm-up, a level part and a decay.

    `settings.warmup` and `settings.decay` are shares of the steps from `start` to `steps`.

    >>> settings = Config({"learning_rate": 1.0, "warmup": 0.25, "decay": 0.5, "decay_shape": "linear"})
    >>> [learning_rate(step, 8, settings) for step in range(8)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    shape, span = settings.decay_shape, steps - start
    warmup = round(settings.warmup * span)
    decay = min(round(settings.decay * span), span - warmup)
    share = max(0.0, 1 - (steps - step) / decay) if decay else 0.0
    if shape == "inverse_sqrt":  # It follows the step, whatever the budget.
        factor = math.sqrt(LEVEL_STEPS / max(step, LEVEL_STEPS))
    elif not 0 <= (factor := find_plugin("train.decay_shape", shape)(share)) < math.inf:
        raise UserError(f"train.decay_shape={shape} gave {factor} at {share:g}; it must be finite and >= 0.")
    if step - start < warmup:
        factor = min(factor, (step - start + 1) / warmup)
    return float(settings.learning_rate * factor)


def linear(share: float) -> float:
    """Decays in a straight line."""
    return 1 - share


def sqrt(share: float) -> float:
    """Decays steeply at first, as ModernBERT does."""
    return 1 - math.sqrt(share)


def cosine(share: float) -> float:
    """Decays along half a cosine wave."""
    return (1 + math.cos(math.pi * share)) / 2
