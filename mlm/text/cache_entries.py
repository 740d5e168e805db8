"""What the cache holds, and pruning it. `MLM_CACHE` may hold other things too, which are left alone."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from mlm import files
from mlm.text.cache import DRAFT, builder_lock, is_held, sweep_drafts

_KEY = "[0-9a-f]{32}"
# An entry is ours if its name fits, and so does each file in it or, if it is a file, its start.
_DIRECTORIES = {
    "stores": r"(manifest|copies-\w+)\.json|(tokens(-\d+)?|offsets|counts)\.bin|checkpoint\.npz",
    "tokenizers": r"mlm_tokenizer\.json",
    "demo": r"(train|valid)\.txt|digests\.json",
}
_FILES = {
    "indexes": (rf"{_KEY}\.arrow", b"mlm.index"),
    "digests": (rf"{_KEY}\.json", b'"stamp"'),
    "compiled": (r".+-[0-9a-f]{64}-(cache|atime)", b""),
}
KINDS = (*_DIRECTORIES, *_FILES)


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    bytes: int
    used: float
    """When it was last made or read, in seconds since the epoch."""
    unfinished: bool


def entries() -> list[Entry]:
    """Lists what the cache holds."""
    found = []
    for kind, folder in _folders():
        for path in sorted(folder.glob("*")):
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                if _is_ours(kind, path):
                    found.append(_describe(kind, path))
    return found


def remove(entry: Entry) -> bool:
    """Leaves an entry that a process is building or training on, and says whether it is gone."""
    path = entry.path
    with files.writing(path), contextlib.ExitStack() as stack:
        if entry.kind in _DIRECTORIES:
            lock = builder_lock(path.with_name(_key_of(path)))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except TimeoutError:
                return False
            if is_held(path):
                return False
        files.remove(path)
    return True


def sweep() -> None:
    """Removes what killed processes left in the cache, except preparations that can be resumed."""
    for kind in KINDS:
        with contextlib.suppress(OSError):
            sweep_drafts(files.cache_root() / kind)


def _folders() -> Iterator[tuple[str, Path]]:
    root = files.cache_root()
    yield from ((kind, root / kind) for kind in KINDS)
    yield from (("compiled", folder) for folder in sorted(root.glob("compiled/*python-3*")))


def _key_of(path: Path) -> str:
    return draft[1] if (draft := DRAFT.fullmatch(path.name)) else path.name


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
