"""The callbacks for Weights & Biases and MLflow. A resumed run continues the tracked run that it began."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from mlm.config import Config, flatten
from mlm.errors import UserError
from mlm.files import is_remote, read_json, write_json


class WandB:
    """Logs to the project and in the mode that W&B's environment variables name."""

    def __init__(self, config: Config, workdir: Path, step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        note, directory = workdir / "wandb.json", None if is_remote(workdir) else workdir
        options: dict[str, Any] = {"id": _run_id(note, step), "resume": "allow", "reinit": "create_new"}
        try:
            self._run = wandb.init(name=workdir.name, dir=directory, config=config.to_dict(), **options)
        except wandb.Error as error:
            raise UserError(f"callbacks=wandb cannot start (WANDB_MODE=offline can): {error}") from error
        write_json(note, self._run.id)

    def __call__(self, step: int, metrics: dict[str, float], model: Any) -> None:
        self._run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        """Ends the tracked run, as failed if training was cut short."""
        self._run.finish(exit_code=1 if sys.exception() else 0)


class MLflow:
    """Logs to the store and the experiment that MLflow's environment variables name."""

    def __init__(self, config: Config, workdir: Path, step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow, note = mlflow, workdir / "mlflow.json"
        try:
            run = mlflow.start_run(_run_id(note, step), run_name=workdir.name, nested=True)
        except mlflow.MlflowException as error:
            cure = f"check MLFLOW_TRACKING_URI, or delete any {note} to begin a new tracked run"
            raise UserError(f"callbacks=mlflow cannot start; {cure}: {error}") from error
        write_json(note, run.info.run_id)
        if not run.data.params:  # MLflow refuses to change them.
            mlflow.log_params(flatten(config))

    def __call__(self, step: int, metrics: dict[str, float], model: Any) -> None:
        # A name may hold a label, and MLflow takes only some characters.
        self._mlflow.log_metrics({re.sub(r"[^\w. -]", "_", name): x for name, x in metrics.items()}, step)

    def close(self) -> None:
        """Ends the tracked run, as failed if training was cut short."""
        self._mlflow.end_run("FAILED" if sys.exception() else "FINISHED")


def _run_id(note: Path, step: int) -> str | None:
    return read_json(note) if step and note.exists() else None
