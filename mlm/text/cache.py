"""The cache: building an entry once, whichever process is killed; listing the entries, and pruning them.

`MLM_CACHE` may hold other things too, which are left alone.
"""

import contextlib
import dataclasses
import os
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock

from mlm import files
from mlm.console import log
from mlm.errors import UserError

if sys.platform != "win32":
    import fcntl

CHECKPOINT = "checkpoint.npz"
"""A draft that holds this file is kept for the next builder to carry on."""

_Value = TypeVar("_Value")
_KEY = "[0-9a-f]{32}"
_DRAFT = re.compile(rf"\.({_KEY})\.partial")
# An entry is ours if its name fits, and so does each file in it or, if it is a file, its start.
_DIRECTORIES = {
    "stores": r"(manifest|copies-\w+)\.json|(tokens(-\d+)?|offsets|counts)\.bin|checkpoint\.npz",
    "tokenizers": r"mlm_tokenizer\.json",
    "keywords": r"[\w.]+\.index\.(npy|json)",
    "demo": r"(train|valid)\.txt|digests\.json",
}
_FILES = {
    "indexes": (rf"{_KEY}\.arrow|\.{_KEY}\.arrow\.resume", b"mlm.index"),
    "digests": (rf"{_KEY}\.json", b'"stamp"'),
    "compiled": (r".+-[0-9a-f]{64}-(cache|atime)", b""),
}
KINDS = (*_DIRECTORIES, *_FILES)


def cached(entry: Path, read: Callable[[], _Value], build: Callable[[], _Value]) -> _Value:
    """What `read` gives. If it raises `UserError`, the entry is missing or damaged, and is built.

    Reading takes no lock and need write nothing, so a read-only cache serves what it has.
    """
    mark_used(entry)
    with contextlib.suppress(UserError):
        return read()
    with sole_builder(entry):
        with contextlib.suppress(UserError):  # Another process may have built it meanwhile.
            return read()
        return build()


def mark_used(entry: Path) -> None:
    """Pruning goes by this time."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def discard(entry: Path) -> None:
    """Makes way for a new `entry`, saying so if there was a damaged one."""
    if os.path.lexists(entry):
        log.warning(f"{entry} is damaged; making it again.")
        with files.writing(entry):
            files.remove(entry)


@contextlib.contextmanager
def sole_builder(entry: Path) -> Iterator[None]:
    """Waits until no other process is building `entry`, and clears what killed builders left near it."""
    lock = builder_lock(entry)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _sweep_drafts(entry.parent)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info(f"Waiting for another process that is building {entry}.")
            lock.acquire()
    except OSError as error:
        raise UserError(
            f"cannot write {entry}: {error.strerror}. Set MLM_CACHE to a directory that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()


def builder_lock(entry: Path) -> filelock.BaseFileLock:
    """The lock that a process holds while it builds `entry`."""
    return filelock.FileLock(entry.parent.parent / "locks" / f"{entry.parent.name}-{entry.name}")


@contextlib.contextmanager
def resumably(directory: Path) -> Iterator[Path]:
    """As `atomically`, for the `sole_builder`, but the draft is the one that an earlier builder left."""
    draft = directory.with_name(f".{directory.name}.partial")
    try:
        with files.writing(directory):
            yield draft
            draft.replace(directory)
            (directory / CHECKPOINT).unlink(missing_ok=True)
    finally:
        _remove_unless_resumable(draft)
        if draft.exists():
            log.info(f"The work so far is kept in {draft}; the same command goes on from there.")


def _sweep_drafts(folder: Path) -> None:
    """Removes the drafts in `folder` that nobody is writing and nobody could carry on."""
    files.sweep(folder)
    for draft in folder.glob(".*.partial"):
        if name := _DRAFT.fullmatch(draft.name):
            # The system frees a dead process's lock, so a draft whose lock is free has no builder.
            with contextlib.suppress(OSError), builder_lock(folder / name[1]).acquire(blocking=False):
                _remove_unless_resumable(draft)


def _remove_unless_resumable(draft: Path) -> None:
    if not (draft / CHECKPOINT).exists():
        shutil.rmtree(draft, ignore_errors=True)


def hold(directory: Path, reader: object) -> None:
    """Keeps `directory` from being pruned for as long as `reader` lives."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            weakref.finalize(reader, os.close, descriptor := os.open(directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def _is_held(directory: Path) -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    bytes: int
    used: float
    """When it was last made or read, in seconds since the epoch."""
    unfinished: bool


def list_entries() -> list[Entry]:
    """Lists what the cache holds."""
    root, found = files.cache_root(), []
    compiled = [("compiled", folder) for folder in sorted(root.glob("compiled/*python-3*"))]
    for kind, folder in [(kind, root / kind) for kind in KINDS] + compiled:
        for path in sorted(folder.glob("*")):
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                if _is_ours(kind, path):
                    found.append(_describe(kind, path))
    return found


def remove_entry(entry: Entry) -> bool:
    """Leaves an entry that a process is building or training on, and says whether it is gone."""
    path = entry.path
    with files.writing(path), contextlib.ExitStack() as stack:
        if entry.kind in _DIRECTORIES:
            lock = builder_lock(path.with_name(_key_of(path)))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except TimeoutError:
                return False
            if _is_held(path):
                return False
        files.remove(path)
    return True


def sweep_cache() -> None:
    """Removes what killed processes left in the cache, except preparations that can be resumed."""
    for kind in KINDS:
        with contextlib.suppress(OSError):
            _sweep_drafts(files.cache_root() / kind)


def _key_of(path: Path) -> str:
    return draft[1] if (draft := _DRAFT.fullmatch(path.name)) else path.name


def _is_ours(kind: str, path: Path) -> bool:
    if path.is_symlink():
        return False
    if kind in _DIRECTORIES:
        if not (re.fullmatch(_KEY, _key_of(path)) and path.is_dir()):
            return False
        names = [child.name for child in path.iterdir() if not child.match(files.SCRATCH)]
        return bool(names) and all(re.fullmatch(_DIRECTORIES[kind], name) for name in names)
    pattern, mark = _FILES[kind]
    if not (re.fullmatch(pattern, path.name) and path.is_file()):
        return False
    if not mark:  # Reading a compiled program would count as using it.
        return True
    with path.open("rb") as file:
        return mark in file.read(4096)


def _describe(kind: str, path: Path) -> Entry:
    status = path.stat()
    size = sum(each.lstat().st_size for each in path.iterdir()) if kind in _DIRECTORIES else status.st_size
    # JAX reads its programs itself, so only the file system knows when.
    used = max(status.st_mtime, status.st_atime) if kind == "compiled" else status.st_mtime
    return Entry(kind, path, size, used, unfinished=path.name != _key_of(path))
