"""Pretrains a small encoder with an Optax optimiser and a decay shape of one's own."""

import optax

import mlm


def lion(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Lion (Chen et al. 2023), with weight decay on matrices and tables alone."""
    return optax.lion(
        schedule, weight_decay=0.1, mask=lambda weights: {k: x.ndim > 1 for k, x in weights.items()}
    )


def quadratic(share: float) -> float:
    """Gives the factor on the peak rate when `share` of the decay has passed."""
    return (1 - share) ** 2


if __name__ == "__main__":
    config = mlm.load_config("bert:tiny")
    config.optimizer.kind = f"{__name__}:lion"
    config.train.decay_shape = f"{__name__}:quadratic"
    config.train.learning_rate = 5e-4  # Lion wants a lower rate than AdamW.
    config.train.steps = 40
    config.model.update(layers=1, width=32, heads=2, dropout=0.0, attention_dropout=0.0)
    config.loss.next_sentence = 0.0
    config.data.update(length=32, valid_tokens=2_000)
    config.tokenizer.size = 1_000
    model = mlm.train(config, "runs/optax_optimizer")
    print(f"held-out loss {model.metrics['valid_loss']:.3f}")
