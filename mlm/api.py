"""The two calls that do in Python what the command line does."""

import os

from mlm.config import Config
from mlm.config.trust import trusting, trusts_its_configs
from mlm.hub.load import load_to_use
from mlm.inference.pretrained import Pretrained


def load(
    model: str | os.PathLike[str], *, precision: str = "float32", trust_code: bool = False
) -> Pretrained:
    """Opens a model with its tokenizer, ready to use.

    Args:
        model: A work directory, one of its checkpoints, a Hugging Face directory, a hub `NAME[@REVISION]`
            or an ONNX export.
        precision: As `compute.precision`. It holds for predicting, embedding, encoding and scoring.
        trust_code: Lets the model import the block or task that it names as `module:Class`. Importing runs
            that code, so such a model is otherwise refused.
    """
    with trusting(any_code=trust_code):
        return Pretrained(load_to_use(os.fspath(model)), precision)


@trusts_its_configs
def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, extend: bool = False
) -> Pretrained:
    """Trains `config` to the end of its budget and returns the model.

    The run is kept in `workdir`, by default under `runs/`, and resumes if that holds part of it. With
    `extend`, a finished run there goes on to the config's larger budget.
    """
    from mlm.training.run import run  # Inference starts a second sooner without the trainer's imports.

    return load(run(config, workdir, extend=extend))
