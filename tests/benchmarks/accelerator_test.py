import subprocess
import sys

import pytest
from absl.testing import absltest

from tests import toy_run


@pytest.mark.slow
class AcceleratorTest(absltest.TestCase):
    def test_the_command_checks_both_kernels_the_loss_and_training(self):
        line = [sys.executable, "benchmarks/accelerator.py", "--only=checks", "--size=tiny"]
        done = subprocess.run(line, cwd=toy_run.ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        for check in ("pallas", "splash", "loss over 250,002 pieces", "float32 training"):
            self.assertRegex(done.stdout, rf"{check}.* \| ok \|")


if __name__ == "__main__":
    absltest.main()
