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
