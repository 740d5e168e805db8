"""Settings for the whole process. The command line applies them; importing the library changes nothing."""

import ctypes
import os
import platform

from mlm.files import cache_root

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's scratch memory back, only to fault it in again on the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas map large blocks afresh whatever the above say.


def cache_compilations() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a place for them already."""
    import jax

    directory = cache_root() / "compiled"
    if not jax.config.values["jax_compilation_cache_dir"]:
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError:
            return  # Only speed is lost.
        jax.config.update("jax_compilation_cache_dir", os.fspath(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
