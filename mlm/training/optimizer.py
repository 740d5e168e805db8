"""AdamW and its schedule."""

import optax

from mlm.config import Config
from mlm.models.model import Weights


def make_optimizer(settings: Config) -> optax.GradientTransformation:
    """AdamW at a rate of 1. The step scales its updates, so one compiled program serves any schedule."""
    return optax.adamw(
        1.0,
        b1=settings.beta1,
        b2=settings.beta2,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
        mask=decays,
    )


def decays(weights: Weights) -> dict[str, bool]:
    """Matrices and tables decay; biases and norm scales do not. The role decides, never the rank."""
    return {name: name.rpartition(".")[2] in ("kernel", "embedding") for name in weights}


def learning_rate(step: int, steps: int, settings: Config) -> float:
    """The rate of update number `step`, counted from 0: linearly up, level, and linearly down to the end.

    `settings.warmup` and `settings.decay` are shares of the run. No update has a rate of zero.

    >>> settings = Config({"learning_rate": 1.0, "warmup": 0.25, "decay": 0.5})
    >>> [learning_rate(step, 8, settings) for step in range(8)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    rising = round(settings.warmup * steps)
    falling = min(round(settings.decay * steps), steps - rising)
    share = min(1, (step + 1) / rising if rising else 1, (steps - step) / falling if falling else 1)
    return float(settings.learning_rate * share)
