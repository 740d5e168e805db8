"""Orbax checkpoints: `weights` by dotted name, and the `optimizer` state beside them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from mlm.console import log
from mlm.errors import UserError
from mlm.files import absolute, read_json
from mlm.models.model import Weights


class Checkpoints:
    """Saves in the background. Keeps the newest few and, if asked, the one with the least held-out loss.

    All hosts make the same calls, and each writes a share of the arrays.
    """

    def __init__(self, directory: Path, *, keep: int, keep_best: bool) -> None:
        self._directory = directory
        kept: list[Any] = [policies.LatestN(keep)]
        if keep_best:
            best = policies.BestN(
                get_metric_fn=_loss, reverse=True, n=1, keep_checkpoints_without_metrics=False
            )
            kept.append(best)
        options = ocp.CheckpointManagerOptions(
            best_fn=_loss,  # Without it Orbax stores no metrics.
            best_mode="min",
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
        )
        with self._saving():
            if jax.process_index() == 0:
                _drop_unreadable_scores(directory)
            self._manager = ocp.CheckpointManager(absolute(directory), options=options)

    def save(self, step: int, weights: Weights, optimizer: Any, valid_loss: float | None = None) -> None:
        """Returns once the arrays are copied, so the next step may overwrite them."""
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(weights), optimizer=ocp.args.StandardSave(optimizer)
        )
        with self._saving():
            self._manager.save(
                step, args=items, metrics=None if valid_loss is None else {"valid_loss": valid_loss}
            )

    def check(self) -> None:
        """Raises at once if a background save has failed."""
        # Not `check_for_errors`: it takes the error from Orbax's own thread, which then deletes older saves.
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        with self._saving():
            self._manager.wait_until_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._saving():
            self._manager.close()  # Waits for the last save, and raises if it failed.

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"cannot save a checkpoint in {self._directory}: {_cause(error)}. Earlier checkpoints are "
                "unharmed, and the same command resumes from the newest."
            ) from error


def restore(checkpoint: Path, item: str, like: Any) -> Any:
    """Reads `weights` or `optimizer` into the shapes and shardings of `like`, whatever mesh saved them.

    Hosts read on their own, so one may open a model that the others never ask for.
    """
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone) as reader:
            layout = ocp.checkpoint_utils.construct_restore_args(like)
            wanted = ocp.args.PyTreeRestore(like, restore_args=layout, partial_restore=True)
            return jax.block_until_ready(reader.restore(absolute(checkpoint) / item, args=wanted))
    except Exception as error:  # Orbax has no one type for a damaged file.
        raise UserError(
            f"cannot read the checkpoint {checkpoint}: {_cause(error)}. If it is damaged, move it away, and "
            "the one before it will be used."
        ) from error


def _drop_unreadable_scores(directory: Path) -> None:
    """Orbax does without a checkpoint's score if it is missing, but will not start if it is damaged."""
    for score in directory.glob("*/metrics/metrics"):
        try:
            read_json(score)
        except UserError:
            log.warning(f"the checkpoint {score.parents[1]} is damaged and will not be kept as the best.")
            score.unlink()


def _loss(metrics: dict[str, float]) -> float:
    return metrics["valid_loss"]


def _cause(error: BaseException) -> str:
    """The system's own words if they can be found, since TensorStore's messages run to pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    if code := re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
