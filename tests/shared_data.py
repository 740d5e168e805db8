"""Real corpora that are kept beside the checkout; tests that need them skip without them."""

import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / "shared" / "data"


def shared(name):
    if not (ROOT / name).exists():
        raise unittest.SkipTest(f"needs the data set {name} in ../shared/data")
    return ROOT / name
