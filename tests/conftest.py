"""Only what it takes to share the absltest suite among pytest's workers."""

import gc
import os

import pytest
from absl import flags
from absl.testing import absltest  # noqa: F401  It defines the flag test_tmpdir.

import tests

# Tests that share trained runs go to one worker, which then trains each once.
GROUPS = dict.fromkeys(["cli", "inference", "instruments", "training", "workdir"], "toy_run")
GROUPS["objectives"] = "recipes"


def pytest_configure():
    """Workers share compiled programs, and no other files."""
    scratch = tests.own_directory()
    os.environ["MLM_CACHE"] = f"{scratch}/cache"
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.test_tmpdir = f"{scratch}/tmp"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Other tests stay with their file, as do slow ones, which would make one group most of their set."""
    for item in items:
        if item.path.name.endswith("_test.py"):
            if any(getattr(each, "is_slow", False) for each in (item.obj, item.cls)):
                item.add_marker(pytest.mark.slow)
            folder = item.path.parent.name
            shared = None if item.get_closest_marker("slow") else GROUPS.get(folder)
            item.add_marker(pytest.mark.xdist_group(shared or f"{folder}.{item.path.stem}"))


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would search all of PyTorch.
    gc.freeze()
    gc.set_threshold(20_000)
