"""What every runner shares: the text, one vocabulary, and the held-out rows under fixed masks."""

import argparse
import dataclasses
from pathlib import Path
from typing import Self

import jax
import numpy as np

import mlm
from mlm import cli
from mlm.objectives.evaluation import held_out_keys
from mlm.training.experiment import Experiment

VOCABULARY = 8_192
LENGTH = 128


@dataclasses.dataclass(frozen=True)
class Trial:
    text: Path
    workdir: Path
    size: str

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--text", type=Path, required=True, help="holds train-0*.txt.gz and valid.txt.gz")
        parser.add_argument("--workdir", type=Path, default=Path("runs/speedrun"))
        parser.add_argument("--size", default="mini")

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        """Trains the vocabulary if need be. That leaves out the eighth file, on which settings are tried."""
        trial = cls(arguments.text, arguments.workdir, arguments.size)
        if not (out := Path(trial.settings["tokenizer.path"])).exists():
            flags = [f"--data={trial.text}/train-0[0-6]*", "--kind=wordpiece", f"--size={VOCABULARY}"]
            if status := cli.run(["tokenizer", *flags, f"--out={out}"]):
                raise SystemExit(status)
        return trial

    @property
    def settings(self) -> dict[str, str]:
        return {
            "data.train": str(self.text / "train-*"),
            "data.valid": str(self.text / "valid.txt.gz"),
            "tokenizer.path": str(self.workdir / "vocabulary"),
        }

    def experiment(self, **settings: float) -> Experiment:
        config = mlm.load_config(f"mlm_base:{self.size}")
        config.update_from_flattened_dict({"data.length": LENGTH, **self.settings, **settings})
        return Experiment.of(config)

    def held_out(self) -> dict[str, np.ndarray]:
        """The very rows and masks that a run of mlm is measured on."""
        experiment = self.experiment()
        valid = experiment.data.held_out[0].rows
        indices, rows = next(valid.batches(len(valid.indices)))
        return jax.device_get(jax.jit(experiment.objective.corrupt_batch)(held_out_keys(indices), rows))
