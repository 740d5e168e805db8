import gc
import os
import subprocess
import sys
import tempfile

import pytest
from absl import flags
from absl.testing import absltest  # noqa: F401  It defines the flag test_tmpdir.

# These settings are in the environment so that subprocesses follow them.
# Most programs run once or twice, and unoptimised code takes half as long to compile.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# PyTorch's idle threads spin, on the core that the other worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# ONNX Runtime reads this when it is first imported, which a peer library may do before mlm does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# XLA's older code generator, on one thread, needs only a third of that.
QUICK_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

# Tests that share trained runs go to one worker, which then trains each once.
GROUPS = dict.fromkeys(["cli", "inference", "instruments", "training", "workdir"], "toy_run")
GROUPS["objectives"] = "recipes"


def pytest_configure(config):
    """Keeps the suite out of the user's cache, and parallel workers out of each other's files."""
    scratch = tempfile.TemporaryDirectory(prefix="mlm-tests-")
    config.add_cleanup(scratch.cleanup)
    os.environ["MLM_CACHE"] = f"{scratch.name}/cache"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch.name}/compiled"
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.test_tmpdir = f"{scratch.name}/tmp"
    if "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = QUICK_COMPILER if is_known_to_xla(QUICK_COMPILER) else ""


def is_known_to_xla(options):
    """Its options come and go, and it aborts the process over one that has gone."""
    command = [sys.executable, "-c", "from jaxlib import xla_client; xla_client.CompileOptions()"]
    environment = os.environ | {"XLA_FLAGS": options}
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Other tests stay with their file, as do slow ones, which would make one group most of their set."""
    for item in items:
        if item.path.name.endswith("_test.py"):
            folder = item.path.parent.name
            shared = None if item.get_closest_marker("slow") else GROUPS.get(folder)
            item.add_marker(pytest.mark.xdist_group(shared or f"{folder}.{item.path.stem}"))


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would search all of PyTorch.
    gc.freeze()
    gc.set_threshold(20_000)
