import dataclasses
import os
import re
import subprocess
import sys

import pytest
from absl.testing import absltest

from mlm.runtime.devices import GIB, find_accelerator
from mlm.training.memory import HEADROOM
from mlm.training.stand_ins import NamedMesh
from tests import toy_run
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
        sample = setup.sample_rows(128)
        self.assertEqual(1_536 % rows, 0)
        self.assertLessEqual(sum(setup.memory.estimate(sample, rows, True)), room)
        self.assertGreater(sum(setup.memory.estimate(sample, larger, True)), room)

    def test_one_row_is_always_tried(self):
        self.assertEqual(on_gpu(0.001).micro_batch, 1)

    @pytest.mark.slow
    def test_the_plan_is_within_15_percent_of_the_compiler(self):
        cases = ["data", "shards", "tensor", "remat", "parts", "electra"]
        command = [sys.executable, "benchmarks/memory.py", *cases]
        environment = os.environ | {"PYTHONPATH": str(toy_run.ROOT)}
        table = subprocess.check_output(command, cwd=toy_run.ROOT, env=environment, text=True)
        errors = [float(error) for error in re.findall(r"([+-][\d.]+)% \|", table)]
        self.assertLen(errors, len(cases))
        self.assertLess(max(map(abs, errors)), 15, table)


if __name__ == "__main__":
    absltest.main()
