import gc
import os
import tempfile

import pytest
from absl import flags

# Most programs run once or twice, and unoptimised code takes half as long to compile. Subprocesses follow.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tests that share trained runs go to one worker, which then trains each once.
GROUPS = {"objectives": "recipes", **dict.fromkeys(["cli", "inference", "training", "workdir"], "toy_run")}


def pytest_configure(config):
    flags.FLAGS.mark_as_parsed()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name.endswith("_test.py") and item.path.parent.name in GROUPS:
            item.add_marker(pytest.mark.xdist_group(GROUPS[item.path.parent.name]))


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would search all of PyTorch.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_scratch():
    """Keeps the suite out of the user's cache, and parallel workers out of each other's files."""
    with tempfile.TemporaryDirectory(prefix="mlm-tests-") as scratch:
        os.environ["MLM_CACHE"] = f"{scratch}/cache"
        flags.FLAGS.test_tmpdir = f"{scratch}/tmp"
        yield
