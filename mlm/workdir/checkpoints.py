"""Orbax checkpoints: `weights` by dotted name, and the `optimizer` state beside them."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from mlm.console import log
from mlm.errors import UserError
from mlm.files import absolute, read_json
from mlm.models.model import Weights
from mlm.workdir.checksums import DamagedCheckpoint, has_checksums, verify, write_checksums


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Saves in the background. Keeps the newest few and, if asked, the one with the least held-out loss.

    All hosts make the same calls, and each writes a share of the arrays.
    """

    def __init__(self, directory: Path, *, keep: int, keep_best: bool) -> None:
        self._directory, self._step = directory, 0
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
            async_options=ocp.options.AsyncOptions(post_finalization_callback=self._seal),
        )
        with self._saving():
            if jax.process_index() == 0:
                _drop_unreadable_scores(directory)
            self._manager = ocp.CheckpointManager(absolute(directory), options=options)

    def save(
        self,
        step: int,
        weights: Weights,
        optimizer: Any,
        valid_loss: float | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Returns once the arrays are copied, so the next step may overwrite them.

        `valid_loss` ranks the checkpoint, lowest first. `metrics` are its line of `metrics.jsonl`.
        """
        trees = {"weights": weights, "optimizer": optimizer}  # Orbax refuses a stateless optimiser's.
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items() if jax.tree.leaves(tree)}
        rank = {} if valid_loss is None else {"valid_loss": valid_loss}
        self.wait()  # The save before still needs its own step.
        self._step = step
        with self._saving():
            self._manager.save(
                step, args=ocp.args.Composite(**items), metrics=rank | {"figures": metrics or {}}
            )

    def check(self) -> None:
        """Raises at once if a background save has failed."""
        # Not `check_for_errors`: it takes the error from Orbax's own thread, which then deletes older saves.
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        """Returns once the save in progress is whole."""
        with self._saving():
            self._manager.wait_until_finished()

    def __exit__(self, *_: object) -> None:
        with self._saving():
            self._manager.close()  # Waits for the last save, and raises if it failed.

    def _seal(self) -> None:
        """Orbax calls it in the background on the first host, when all is written but not yet committed."""
        for path in self._directory.iterdir():
            if re.fullmatch(rf"{self._step}(\.orbax-checkpoint-tmp.*)?", path.name):
                write_checksums(path)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"cannot save a checkpoint in {self._directory}: {_cause(error)}. Earlier checkpoints are "
                "unharmed, and the same command resumes from the newest."
            ) from error


def restore(checkpoint: Path, item: str, like: Any, *, verified: bool = False) -> Any:
    """Reads `weights` or `optimizer` into the shapes and shardings of `like`, whatever mesh saved them.

    Hosts read on their own, so one may open a model that the others never ask for. One of them
    compares the checksums, and the others take the files as `verified`.
    """
    if not jax.tree.leaves(like):
        return like
    if not verified:
        verify(checkpoint, item)
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone) as reader:
            if item == "weights":
                _check_blocks(reader.handler.metadata(epath.Path(absolute(checkpoint) / item)).tree, like)
            layout = ocp.checkpoint_utils.construct_restore_args(like)
            wanted = ocp.args.PyTreeRestore(like, restore_args=layout, partial_restore=True)
            tree = jax.block_until_ready(reader.restore(absolute(checkpoint) / item, args=wanted))
    except Exception as error:  # Orbax has no one type for a damaged file.
        if has_checksums(checkpoint) or isinstance(error, MemoryError | jax.errors.JaxRuntimeError):
            raise UserError(f"cannot read the checkpoint {checkpoint}: {_cause(error)}.") from error
        raise DamagedCheckpoint(checkpoint, _cause(error)) from error
    if not has_checksums(checkpoint) and not all(map(_is_finite, jax.tree.leaves(tree))):
        raise DamagedCheckpoint(checkpoint, f"some numbers in {item}/ are not finite")
    return tree


def _check_blocks(stored: Any, like: Any) -> None:
    """A user's block may have been edited since, and a weight that it lost would be passed over."""
    then, now = ({(n, tuple(x.shape)) for n, x in each.items() if ".blocks." in n} for each in (stored, like))
    if changed := [name for name, _ in then ^ now if name.startswith("encoder.")]:
        raise ValueError(f"{min(changed)} is not as it was in training; use the model.block code of that run")


def _is_finite(array: Any) -> bool:
    parts = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else [array]
    return all(np.isfinite(part).all() for part in parts)


def _drop_unreadable_scores(directory: Path) -> None:
    """Orbax does without a checkpoint's score if it is missing, but will not start if it is damaged."""
    for score in directory.glob("*/metrics/metrics"):
        try:
            read_json(score)
        except UserError:
            log.warning(f"the checkpoint {score.parents[1]} is damaged and will not be kept as the best.")
            score.unlink()


def _loss(metrics: dict[str, float]) -> float:
    return metrics.get("valid_loss", math.inf)  # Of those that have no rank, the newest counts as best.


def _cause(error: BaseException) -> str:
    """The system's own words if they can be found, since TensorStore's messages run to pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    if code := re.search(r"(?:OS error |os_error_code='|Errno )(\d+)", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
