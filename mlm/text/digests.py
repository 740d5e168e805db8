"""Digests of file content, remembered so that an unchanged file is read only once."""

import contextlib
import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from mlm.console import Progress
from mlm.errors import UserError
from mlm.files import cache_root, is_remote, read_json, write_json
from mlm.text.cache import mark_used
from mlm.text.readers.sources import object_stamp
from mlm.text.readers.streams import reading

SMALLEST_REMEMBERED_BYTES = 1 << 20
# File times are coarse: a file this fresh could be edited again and keep its time stamps.
SETTLING_SECONDS = 2.0


def digest_of(value: Any) -> str:
    """A hex digest of anything that JSON can spell."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def file_digest(*paths: Path) -> str:
    """A hex digest of local files' content, end to end. An object in a bucket is known by its checksum."""
    if is_remote(paths[0]):
        return digest_of([object_stamp(path) for path in paths])
    with reading(paths[0]):
        statuses = [path.stat() for path in paths]
        size, changed = sum(s.st_size for s in statuses), max(s.st_ctime for s in statuses)
        if size < SMALLEST_REMEMBERED_BYTES or time.time() - changed < SETTLING_SECONDS:
            return hash_content(paths).hexdigest()
        stamp = [fact for s in statuses for fact in (s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)]
        note = cache_root() / "digests" / f"{digest_of(str(paths[0].resolve()))}.json"
        # The note only saves time, so a missing, damaged or unwritable one is no error.
        with contextlib.suppress(UserError):
            match read_json(note):
                case {"stamp": known, "digest": str(digest)} if known == digest_of([stamp, digest]):
                    mark_used(note)
                    return digest
        digest = hash_content(paths).hexdigest()
        with contextlib.suppress(UserError, OSError):
            write_json(note, {"stamp": digest_of([stamp, digest]), "digest": digest})
        return digest


def hash_content(paths: Sequence[Path]) -> xxhash.xxh3_128:
    """A running hash that has taken in the files, and can take more."""
    running, done = xxhash.xxh3_128(), 0
    label = f"Checking {paths[0].name if len(paths) == 1 else f'{len(paths)} files'}"
    with Progress(label, sum(path.stat().st_size for path in paths) >> 20, unit="MiB") as bar:
        for path in paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    running.update(block)
                    done += len(block)
                    bar.update(done >> 20)
    return running
