"""What both sides share: the text, one vocabulary, and the held-out rows under fixed masks."""

import argparse
import dataclasses
from pathlib import Path

import jax
import numpy as np

import mlm
from mlm.objectives.evaluation import held_out_keys
from mlm.training.experiment import Experiment

VOCABULARY = 8_192
LENGTH = 128
SETS = ("text", "text-simple")


@dataclasses.dataclass(frozen=True)
class Trial:
    data: Path
    size: str

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--data", type=Path, required=True, help=f"holds {' and '.join(SETS)}")
        parser.add_argument("--size", default="mini", help="the peer's; ours is auto")
        parser.add_argument("--workdir", type=Path, default=Path("runs/race"))

    @property
    def settings(self) -> dict[str, str | int]:
        return {
            "data.train": ",".join(str(self.data / name / "train-*") for name in SETS),
            "data.valid": ",".join(str(self.data / name / "valid*") for name in SETS),
            "data.length": LENGTH,
            "tokenizer.size": VOCABULARY,
        }

    def experiment(self, recipe: str, **settings: float) -> Experiment:
        config = mlm.load_config(f"{recipe}:{self.size}")
        config.update_from_flattened_dict(self.settings | settings)
        return Experiment.of(config)

    def held_out(self) -> dict[str, np.ndarray]:
        """The very rows and masks that a run of `mlm_fast` is measured on."""
        experiment = self.experiment("mlm_fast")
        valid = experiment.data.held_out[0].rows
        indices, rows = next(valid.batches(len(valid.indices)))
        return jax.device_get(jax.jit(experiment.objective.corrupt_batch)(held_out_keys(indices), rows))
