"""The two calls that do in Python what the command line does."""

import os

from mlm.config import Config
from mlm.hub.load import load_to_use
from mlm.inference.pretrained import Pretrained


def load(model: str | os.PathLike[str], *, precision: str = "float32") -> Pretrained:
    """Opens a work directory, one of its checkpoints, a Hugging Face directory, a hub name or an ONNX export.

    `precision` is as `compute.precision`, and holds for predicting, embedding and measuring a task.
    """
    return Pretrained(load_to_use(os.fspath(model)), precision)


def train(config: Config, workdir: str | os.PathLike[str] | None = None) -> Pretrained:
    """Runs `config` to the end of its budget, resuming if `workdir` holds part of it; returns the model."""
    from mlm.training.run import run  # Inference starts a second sooner without the trainer's imports.

    return load(run(config, workdir))
