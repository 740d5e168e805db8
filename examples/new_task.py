"""A new task: ordinal regression, which knows that 4 stars lie nearer to 5 than to 1 (Niu et al. 2016)."""

import random
from pathlib import Path

import numpy as np
import optax

import mlm
from mlm.objectives import Term
from mlm.tasks import Task

WORDS = ["awful", "poor", "fair", "good", "superb"]


class Stars(Task):
    head = "stars"

    @classmethod
    def head_options(cls, config, tokenizer, examples):
        return {"outputs": 4}  # One logit for each question: more than 1 star? More than 2? And so on.

    def targets(self, example):
        return {"above": (int(example.label) > np.arange(1, 5)).astype(np.float32)}

    def terms(self, model, batch, dropout_keys):
        logits = self.outputs(model, batch, dropout_keys)  # [rows, slots, 4]: a row packs several examples.
        losses = optax.sigmoid_binary_cross_entropy(logits, batch["above"]).sum(axis=-1)
        return {"loss": Term.of(losses, batch["filled"])}

    def predict(self, example, logits):
        return 1 + int((logits > 0).sum())

    def metrics(self, examples, predictions):
        errors = np.abs([int(each.label) - stars for each, stars in zip(examples, predictions, strict=True)])
        return {"exact": (errors == 0).mean(), "mean_error": errors.mean()}


if __name__ == "__main__":
    ratings = random.Random(0).choices(range(1, 6), k=600)
    lines = [f"room {number} was {WORDS[stars - 1]},{stars}" for number, stars in enumerate(ratings)]
    Path("runs").mkdir(exist_ok=True)
    Path("runs/stars.csv").write_text("\n".join(["text,label", *lines]))

    config = mlm.default_config("tiny")
    config.objective = "new_task:Stars"
    config.data.train = "runs/stars.csv"
    config.train.steps = 60
    model = mlm.train(config, "runs/new_task")
    print(list(model.predict(["room 7 was poor", "room 8 was superb"])))
