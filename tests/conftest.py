import os
import tempfile

import pytest
from absl import flags


def pytest_configure(config):
    flags.FLAGS.mark_as_parsed()


@pytest.fixture(scope="session", autouse=True)
def private_scratch():
    """Keeps the suite out of the user's cache, and parallel workers out of each other's files."""
    with tempfile.TemporaryDirectory(prefix="mlm-tests-") as scratch:
        os.environ["MLM_CACHE"] = f"{scratch}/cache"
        flags.FLAGS.test_tmpdir = f"{scratch}/tmp"
        yield


@pytest.fixture(scope="module")
def quick_compilation():
    """For modules that run each program once or twice: unoptimised code takes half as long to compile."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
