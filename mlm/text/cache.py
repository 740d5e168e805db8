"""Building a directory in the cache once, however many processes want it and whenever one is killed."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from mlm.console import log
from mlm.files import writing

CHECKPOINT = "checkpoint.npz"
"""A draft that holds this file is kept for the next builder to carry on."""


@contextlib.contextmanager
def sole_builder(directory: Path) -> Iterator[None]:
    """Waits until no other process is building `directory`, and clears what killed builders left near it.

    The directory may exist by the time the block runs, so look again before building it with `atomically`.
    """
    lock = _lock_for(directory)
    with writing(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(directory.parent)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info(f"Waiting for another process that is building {directory}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def resumably(directory: Path) -> Iterator[Path]:
    """As `atomically`, for the `sole_builder`, but the draft is the one that an earlier builder left."""
    draft = directory.with_name(f".{directory.name}.partial")
    try:
        with writing(directory):
            yield draft
            draft.replace(directory)
            (directory / CHECKPOINT).unlink(missing_ok=True)
    finally:
        _remove_unless_resumable(draft)
        if draft.exists():
            log.info(f"The work so far is kept in {draft}; the same command goes on from there.")


def _lock_for(directory: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(directory.parent.parent / "locks" / f"{directory.parent.name}-{directory.name}")


def _remove_abandoned_drafts(parent: Path) -> None:
    for draft in parent.glob(".*.partial"):
        # The system frees a dead process's lock, so a draft whose lock is free has no builder.
        lock = _lock_for(parent / draft.name.split(".")[1])
        with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=False):
            _remove_unless_resumable(draft)


def _remove_unless_resumable(draft: Path) -> None:
    if not (draft / CHECKPOINT).exists():
        shutil.rmtree(draft, ignore_errors=True)
