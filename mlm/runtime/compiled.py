"""Damage in JAX's cache of compiled programs.

JAX writes an entry in place, and never over one that exists, so one that a kill has cut would stay for good.
"""

import contextlib
import os
import sys
import time
import zlib
from pathlib import Path

from mlm.text.digests import SETTLING_SECONDS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def remove_damaged(directory: Path) -> None:
    """Reads only the entries that have changed since the last call."""
    mark, began = directory / ".checked", time.time() - SETTLING_SECONDS
    checked = mark.stat().st_mtime if mark.exists() else 0
    for entry in directory.glob("*-cache"):
        with contextlib.suppress(OSError):  # It may be another user's, or gone by now.
            if entry.stat().st_ctime >= checked and not _is_whole(entry.read_bytes()):
                entry.unlink()
    with contextlib.suppress(OSError):
        mark.touch()
        os.utime(mark, (began, began))


def _is_whole(content: bytes) -> bool:
    try:
        (zstd if content.startswith(_ZSTD_MAGIC) else zlib).decompress(content)
    except (zlib.error, zstd.ZstdError):
        return False
    return True
