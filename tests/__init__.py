"""Settings for every test, whether pytest runs it or `python -m tests.FOLDER.NAME_test` does.

They are in the environment so that subprocesses follow them.
"""

import atexit
import gc
import os
import shutil
import subprocess
import sys
import tempfile

# XLA's older code generator, on one thread, needs a third of the time. Its options come and go.
QUICK_COMPILER = ("--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(20_000)  # Tracing makes many short-lived objects.


def own_directory():
    atexit.register(shutil.rmtree, directory := tempfile.mkdtemp(prefix="mlm-tests-"), ignore_errors=True)
    return directory


def _is_known_to_xla(option):
    """It aborts the process over one that has gone."""
    command = [sys.executable, "-c", "from jaxlib import xla_client; xla_client.CompileOptions()"]
    return (
        subprocess.run(command, env=os.environ | {"XLA_FLAGS": option}, capture_output=True).returncode == 0
    )


if (
    "MLM_TESTS" not in os.environ
):  # Otherwise this process was started by a test, or is one of several workers.
    os.environ["MLM_TESTS"] = _scratch = own_directory()
    os.environ["MLM_CACHE"] = f"{_scratch}/cache"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_scratch}/compiled"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Most programs run once or twice, and unoptimised code takes half as long to compile.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("XLA_FLAGS", " ".join(filter(_is_known_to_xla, QUICK_COMPILER)))
    # PyTorch's idle threads spin, on the core that another worker needs.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # ONNX Runtime reads this when it is first imported, which a peer library may do before mlm does.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
