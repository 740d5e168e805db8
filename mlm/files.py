"""Writing that a crash or a full disk cannot leave half done, and the place of the cache."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from mlm.errors import UserError


def cache_root() -> Path:
    """Where tokenizers, token stores and compiled programs are kept: `$MLM_CACHE`, or the user's cache."""
    return Path(os.environ.get("MLM_CACHE") or platformdirs.user_cache_dir("mlm")).expanduser().absolute()


def user_path(typed: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does. `Path.expanduser` raises on a name such as `~draft`."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path`, such as a full disk, into a message that names it."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a free name for a file or directory, which becomes `path` only if the block succeeds.

    A file replaces the old one. A directory needs `path` to be absent or empty.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
