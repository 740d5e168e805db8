"""Digests of file content, remembered so that an unchanged file is read only once."""

import contextlib
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import xxhash

from mlm.console import Progress
from mlm.errors import UserError
from mlm.files import cache_root, read_json, write_json
from mlm.text.streams import reading

SMALLEST_REMEMBERED_BYTES = 1 << 20
# File times are coarse: a file this fresh could be edited again and keep its time stamps.
SETTLING_SECONDS = 2.0


def digest_of(value: Any) -> str:
    """A hex digest of anything that JSON can spell."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with reading(path):
        status = path.stat()
        if status.st_size < SMALLEST_REMEMBERED_BYTES or time.time() - status.st_ctime < SETTLING_SECONDS:
            return _hash_content(path)
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        note = cache_root() / "digests" / f"{digest_of(str(path.resolve()))}.json"
        # The note only saves time, so a missing, damaged or unwritable one is no error.
        with contextlib.suppress(UserError):
            match read_json(note):
                case {"stamp": known, "digest": str(digest)} if known == stamp:
                    return digest
        digest = _hash_content(path)
        with contextlib.suppress(UserError, OSError):
            write_json(note, {"stamp": stamp, "digest": digest})
        return digest


def _hash_content(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with (
        path.open("rb") as file,
        Progress(f"Checking {path.name}", path.stat().st_size >> 20, unit="MiB") as bar,
    ):
        while block := file.read(1 << 20):
            digest.update(block)
            bar.update(file.tell() >> 20)
    return digest.hexdigest()
