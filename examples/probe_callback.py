"""Probes a model while it trains: how likely does it find a sentence, beside the same words reversed?"""

from typing import Any

import mlm

SENTENCE = "It was the end of the day."


class WordOrderProbe:
    """What it returns is recorded in `metrics.jsonl`, as `callback/word_order`."""

    def __init__(self) -> None:
        self.margins: dict[int, float] = {}

    def __call__(self, step: int, metrics: dict[str, float], model: Any) -> dict[str, float] | None:
        if "valid_loss" not in metrics:  # Between evaluations the model is left alone, which costs nothing.
            return None
        right, reversed_ = model.score([SENTENCE, " ".join(SENTENCE.split()[::-1])])
        self.margins[step] = right.score - reversed_.score
        return {"word_order": self.margins[step]}

    def close(self) -> None:
        for step, margin in self.margins.items():
            print(f"step {step}: the right order leads by {margin:.2f} nats")


if __name__ == "__main__":
    config = mlm.load_config("bert:tiny")
    config.callbacks = f"{__name__}:WordOrderProbe"
    config.train.steps = 40
    config.checkpoint.every = 20
    config.model.update(layers=1, width=32, heads=2, dropout=0.0, attention_dropout=0.0)
    config.loss.next_sentence = 0.0
    config.data.update(length=32, valid_tokens=2_000)
    config.tokenizer.size = 1_000
    mlm.train(config, "runs/probe_callback")
