"""Paths on disk or in a bucket, writing that a crash cannot leave half done, and the place of the cache."""

import contextlib
import errno
import importlib.util
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import platformdirs

from mlm.errors import UserError

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}  # The packages that `etils.epath` reaches buckets by.

SCRATCH = ".mlm-*.partial"
_ABANDONED_AFTER_SECONDS = 86_400
_swept: set[Path] = set()

Place = str | os.PathLike[str]
"""A path or a URL, as a user gives it."""


def cache_root() -> Path:
    """Where tokenizers, token stores and compiled programs are kept: `$MLM_CACHE`, or the user's cache."""
    return Path(os.environ.get("MLM_CACHE") or platformdirs.user_cache_dir("mlm")).expanduser().absolute()


def is_remote(path: Place) -> bool:
    """Whether `path` is a bucket's URL.

    >>> is_remote("gs://bucket/run"), is_remote("runs/gs")
    (True, False)
    """
    return os.fspath(path).startswith(tuple(f"{scheme}://" for scheme in _CLIENTS))


def user_path(typed: Place) -> Path:
    """Expands `~` as a shell does. `Path.expanduser` raises on a name such as `~draft`.

    A bucket's URL gives an `etils.epath.Path`, which has most of the methods of a `Path` but must not be
    passed to `Path`, `open`, `os` or `shutil`.
    """
    if not is_remote(typed):
        return Path(os.path.expanduser(typed))  # noqa: PTH111
    scheme, _, place = os.fspath(typed).partition("://")
    if not place.partition("/")[0]:
        raise UserError(f"{typed} names no bucket; write {scheme}://BUCKET/PATH.")
    if not importlib.util.find_spec(client := _CLIENTS[scheme]):
        raise UserError(f"{typed} is in a bucket, which needs {client}; run `pip install {client}`.")
    os.environ.setdefault("EPATH_USE_TF", "false")  # Or it goes through TensorFlow where that is installed.
    import fsspec
    from etils import epath

    # Other hosts and Orbax write there too, and a remembered listing would never show it.
    fsspec.config.conf.setdefault(scheme, {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(os.fspath(typed)))


def absolute(path: Path) -> Path:
    """A bucket's own `absolute` and `resolve` would put the working directory before its URL."""
    return path if is_remote(path) else path.absolute()


@contextlib.contextmanager
def _naming(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception if is_remote(path) else OSError as error:  # noqa: B030  Each client has its own errors.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()).rstrip(".")
        if isinstance(error, FileNotFoundError):  # A bucket's client gives only the path.
            reason = os.strerror(errno.ENOENT)
        raise UserError(f"cannot {action} {path}: {reason}.") from error


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turns a failure to read `path`, such as missing credentials, into a message that names it."""
    return _naming("read", path)


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turns a failure to write `path`, such as a full disk, into a message that names it."""
    return _naming("write", path)


def check_replaceable(path: Path, endings: tuple[str, ...], start: bytes, kind: str) -> None:
    """Refuses an `--out` that holds anything but an earlier result, which begins with the pattern `start`."""
    if path.suffix.lower() not in endings or path.is_dir():
        raise UserError(f"--out={path} must name a file that ends in {endings[0]}.")
    with reading(path):
        if not path.exists():
            return
        with path.open("rb") as file:
            content = file.read(1 << 14)
    if content and not re.match(start, content, re.DOTALL):
        raise UserError(f"{path} exists and is no {kind}; remove it, or name another file with --out.")


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A temporary directory, by default among the system's. After a kill, a later process sweeps it."""
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    if parent not in _swept:  # Listing a large directory for every file written there would be slow.
        _swept.add(parent)
        sweep(parent)
    prefix, suffix = SCRATCH.split("*")
    with contextlib.ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(suffix, prefix, parent))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
            stack.enter_context(filelock.FileLock(directory / "lock", thread_local=False))
            _host_mark(directory).touch()
        (content := directory / "content").mkdir()
        yield content


def sweep(parent: Path) -> None:
    """Removes the `scratch` directories of processes that are gone, whose locks the system has freed.

    A network file system may hide another host's locks, so what that host left must also be a day old.
    """
    for directory in parent.glob(SCRATCH):
        with contextlib.suppress(OSError, NotImplementedError):
            if not directory.is_symlink() and (_host_mark(directory).exists() or _is_old(directory)):
                with filelock.FileLock(directory / "lock", blocking=False):
                    shutil.rmtree(directory, ignore_errors=True)


def _host_mark(directory: Path) -> Path:
    return directory / f"host-{socket.gethostname()}"


def _is_old(directory: Path) -> bool:
    changed = max(path.lstat().st_mtime for path in (directory, *directory.rglob("*")))
    return time.time() - changed > _ABANDONED_AFTER_SECONDS


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a free name for a file or directory, which becomes `path` only if the block succeeds.

    A file replaces the old one. A directory needs `path` to be absent or empty. For a bucket the name
    is a local one, and each file, though not a directory, appears whole.
    """
    if is_remote(path):
        with writing(path), scratch() as directory:
            yield (draft := directory / path.name)
            copy(draft, path)
        return
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch(path.parent) as directory:
            yield (draft := directory / path.name)
            draft.replace(path)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """For readers that need a real file or directory: `path` itself, or a passing copy from a bucket."""
    if not is_remote(path):
        yield path
        return
    with scratch() as directory:
        with reading(path):
            copy(path, local := directory / path.name)
        yield local


def copy(source: Path, target: Path) -> None:
    """Copies a file or a directory, into or out of a bucket."""
    if source.is_dir():
        for child in source.iterdir():
            if child != source:  # Some tools mark a bucket's directory with an object of the same name.
                copy(child, target / child.name)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("wb") as duplicate:
        shutil.copyfileobj(original, duplicate)


def remove(path: Path) -> None:
    """Removes a file or directory, or a bucket's directory, if there is one. A link is not followed."""
    if is_remote(path):
        cast(Any, path).rmtree(missing_ok=True)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically."""
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Reads a JSON file, and names it if it is damaged."""
    with reading(path):
        content = path.read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
