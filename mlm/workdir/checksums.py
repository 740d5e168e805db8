"""Checksums of stored tensors. Orbax has none for its arrays, and reads a zeroed block as numbers."""

from collections.abc import Iterator
from pathlib import Path

import xxhash

from mlm.errors import UserError
from mlm.files import read_json, reading, write_json

CHECKSUMS = "checksums.json"
_ITEMS = ("weights", "optimizer", "metrics")


class DamagedCheckpoint(UserError):
    def __init__(self, checkpoint: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {checkpoint} is damaged ({cause}); use another.")
        self.cause = cause


def checksum(path: Path) -> str:
    """Hashes the bytes themselves, read anew: damage leaves a file's size and times as they were."""
    running = xxhash.xxh3_128()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 22):
            running.update(block)
    return running.hexdigest()


def write_checksums(checkpoint: Path) -> None:
    """Records the checksum of each file of a checkpoint."""
    names = (name for item in _ITEMS if (checkpoint / item).exists() for name in _files(checkpoint, item))
    write_json(checkpoint / CHECKSUMS, {name: checksum(checkpoint / name) for name in sorted(names)})


def has_checksums(checkpoint: Path) -> bool:
    """Tells whether a checkpoint can be verified."""
    with reading(checkpoint):
        return (checkpoint / CHECKSUMS).exists()


def verify(checkpoint: Path, item: str) -> None:
    """Raises `DamagedCheckpoint` if the files of `item` have checksums and differ from them."""
    if not has_checksums(checkpoint):
        return
    try:
        expected = dict(read_json(checkpoint / CHECKSUMS))
    except (UserError, TypeError, ValueError):
        raise DamagedCheckpoint(checkpoint, f"{CHECKSUMS} cannot be read") from None
    for name, digest in expected.items():
        if name.startswith(f"{item}/"):
            if not (checkpoint / name).exists():
                raise DamagedCheckpoint(checkpoint, f"{name} is missing")
            if checksum(checkpoint / name) != digest:
                raise DamagedCheckpoint(checkpoint, f"{name} fails its checksum")


def _files(root: Path, name: str) -> Iterator[str]:
    if (path := root / name).is_dir():
        for child in path.iterdir():
            if child != path:  # Some tools mark a bucket's directory with an object of the same name.
                yield from _files(root, f"{name}/{child.name}")
    elif path.name != "commit_success.txt":  # Orbax's mark, which holds no data.
        yield name
