"""Settings for the whole process. The command line applies them; importing the library changes nothing."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from mlm.files import cache_root

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_OPEN_FILES = 10_000


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's scratch memory back, only to fault it in again on the next.

    Call it before JAX first computes. A CPU's programs then run in the thread that calls them.
    """
    if platform.libc_ver()[0] == "glibc":
        import jax

        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # Only the main thread's arena keeps large blocks. Sharing it would queue the compiler's threads.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def release_freed_memory() -> None:
    """Hands back what the compiler's threads have freed, which no step could use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_garbage_seldom() -> None:
    """Importing, tracing and reading examples make objects by the million, which each collection searches."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def as_if_missing(package: str) -> Iterator[None]:
    """For importing a library that would import `package` if it could."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def allow_many_files() -> None:
    """A mixture keeps three files open for each source, and the usual soft limit is 256 or 1,024."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            allowed = min(_OPEN_FILES, hard) if hard >= 0 else _OPEN_FILES
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def cache_compilations() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a place for them already."""
    import jax

    # JAX compresses its entries in another way from Python 3.14 on, under the same keys.
    directory = cache_root() / "compiled" / sys.implementation.cache_tag
    if not jax.config.values["jax_compilation_cache_dir"]:
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError:
            return  # Only speed is lost.
        jax.config.update("jax_compilation_cache_dir", os.fspath(directory))
        if is_writable := os.access(directory, os.W_OK):
            _remove_damaged(directory)
        # JAX would warn of each program that it fails to write.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1 if is_writable else math.inf)


def _remove_damaged(directory: Path) -> None:
    """JAX writes an entry in place and never over another, so one that a kill has cut would stay for good."""
    from mlm.text.digests import SETTLING_SECONDS  # Not at the top, since it imports the readers.

    # Only entries that have changed since the last call are read.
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
