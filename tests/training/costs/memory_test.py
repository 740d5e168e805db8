import dataclasses
import os
import re
import subprocess
import sys

from absl.testing import absltest

from mlm.analysis.plan import NamedMesh
from mlm.runtime.devices import GIB, find_accelerator
from mlm.training.costs.memory import HEADROOM
from tests import toy_run
from tests.marks import slow
from tests.training.planned import planned

WIDE = {"model.layers": 1, "train.batch": 1_536}


def on_gpu(gibibytes, changes=WIDE):
    device = dataclasses.replace(find_accelerator("t4"), gibibytes=gibibytes)
    return planned("mlm_base:tiny", changes, NamedMesh([device]))


class MemoryTest(absltest.TestCase):
    def test_a_run_takes_the_largest_part_of_its_batch_that_fits(self):
        setup = on_gpu(1)
        room, rows = (1 - HEADROOM) * 0.75 * GIB, setup.micro_batch
        larger = next(n for n in range(rows + 1, 1_537) if 1_536 % n == 0)
        sample = setup.data.phases[0].sample
        self.assertEqual(1_536 % rows, 0)
        self.assertLessEqual(sum(setup.memory.estimate(sample, rows, True)), room)
        self.assertGreater(sum(setup.memory.estimate(sample, larger, True)), room)

    def test_one_row_is_always_tried(self):
        self.assertEqual(on_gpu(0.001).micro_batch, 1)

    @slow
    def test_the_plan_is_within_15_percent_of_the_gpu_compiler(self):
        """That also compiles our kernel, with dropout, with a bias and on a mesh."""
        if not (plugin := os.environ.get("MLM_TESTS_CUDA_PLUGIN")):
            self.skipTest("needs JAX's CUDA plug-in, in the folder that MLM_TESTS_CUDA_PLUGIN names")
        cases = ["shards", "tensor", "parts"]
        command = [sys.executable, "benchmarks/memory.py", *cases]
        table = subprocess.check_output(
            command, cwd=toy_run.ROOT, env=os.environ | {"PYTHONPATH": plugin}, text=True
        )
        errors = [float(error) for error in re.findall(r"pallas.* ([+-][\d.]+)% \|", table)]
        self.assertLen(errors, len(cases))
        self.assertLess(max(map(abs, errors)), 15, table)


if __name__ == "__main__":
    absltest.main()
