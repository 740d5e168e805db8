"""Listing the objects in a bucket, and knowing them without downloading them."""

import contextlib
import glob
import itertools
from pathlib import Path
from typing import Any

from mlm.files import reading, user_path

# Google's checksum follows the content alone. Amazon's and Azure's tags at least change when it does.
_CHECKSUMS = ("crc32c", "ETag", "etag")


def describe_object(path: Path) -> dict[str, Any]:
    """What fsspec knows of it: at least `type` and `size`. `epath` has no checksums, and no dates on S3."""
    with reading(path):
        return _file_system(path).info(str(path))


def object_stamp(path: Path) -> list[Any]:
    """Facts that change when the object's content does."""
    facts = describe_object(path)
    checksum = next((facts[key] for key in _CHECKSUMS if facts.get(key)), None)
    return [facts["size"], checksum or [str(path), str(facts.get("mtime"))]]


def list_objects(url: str) -> dict[Path, int]:
    """The sizes of the objects below a directory or the matches of a glob, in order, less hidden ones.

    `epath` would refuse `**`, and make a request for each object.
    """
    scheme, _, place = url.removesuffix("/**").partition("://")
    fixed = list(itertools.takewhile(lambda name: glob.escape(name) == name, place.rstrip("/").split("/")))
    root = user_path(f"{scheme}://{'/'.join(fixed)}")
    found: dict[str, int] = {}
    with reading(root):
        system = _file_system(root)
        for match, facts in sorted(system.glob(f"{scheme}://{place}", detail=True).items()):
            below = {match: facts} if facts["type"] == "file" else system.find(match, detail=True)
            found |= {name: below[name]["size"] for name in sorted(below, key=lambda name: name.split("/"))}
        if not found:
            with contextlib.suppress(FileNotFoundError):
                system.info(str(root))  # Raises if access was refused, which `glob` does not.
    return {
        user_path(f"{scheme}://{name}"): size
        for name, size in found.items()
        # Some tools mark a directory with an object whose name ends in a slash.
        if not any(part[:1] in ("", ".") for part in name.split("/")[len(fixed) :])
    }


def _file_system(path: Path) -> Any:
    from etils.epath import backend

    return backend.fsspec_backend.fs(path)
