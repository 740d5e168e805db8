"""Building a directory in the cache once, however many processes want it and whenever one is killed."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from mlm.console import log
from mlm.files import writing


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


def _lock_for(directory: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(directory.parent.parent / "locks" / f"{directory.parent.name}-{directory.name}")


def _remove_abandoned_drafts(parent: Path) -> None:
    for draft in parent.glob(".*.partial"):
        # The system frees a dead process's lock, so a draft whose lock is free has no builder.
        lock = _lock_for(parent / draft.name.split(".")[1])
        with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=False):
            shutil.rmtree(draft, ignore_errors=True)
