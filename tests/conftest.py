"""Only what it takes to share the absltest suite among pytest's workers."""

import gc
import os

import pytest
from absl import flags
from absl.testing import absltest  # noqa: F401  It defines the flag test_tmpdir.

import tests


def pytest_configure(config):
    """Workers share compiled programs, and no other files. Nor cores, on which XLA's idle threads spin."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"][2:]) % len(cores) :: worker["workercount"]])
    scratch = tests.own_directory()
    os.environ["MLM_CACHE"] = f"{scratch}/cache"
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.test_tmpdir = f"{scratch}/tmp"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests come first, so that no worker is left with a long one at the end."""
    slow_files = set()
    for item in items:
        if any(
            getattr(each, "is_slow", False)
            for each in (getattr(item, "obj", None), getattr(item, "cls", None))
        ):
            item.add_marker(pytest.mark.slow)
            slow_files.add(item.path)
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all of PyTorch.
