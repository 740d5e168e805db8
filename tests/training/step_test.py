import os
import subprocess
import sys

import jax
import numpy as np
from absl.testing import absltest

from mlm.runtime.mesh import Mesh
from tests import recipes, toy_run

# Between them these have every kind of corruption, and dropout.
SHARDED = {"bert": {"masking.unit": "span", "loss.span_boundary": 1}, "deberta_v3": {}, "t5": {}}


def compare_meshes():
    """Runs in a process with eight simulated devices."""
    for name in SHARDED:
        results = []
        for devices in (jax.devices()[:1], jax.devices()):
            changes = {"train.batch": 16, "train.micro_batch": 8 if len(devices) > 1 else 16} | SHARDED[name]
            setup = recipes.new_setup(name, changes, Mesh(devices))
            step, outcomes = setup.step(), []
            state = step.start(setup.first_weights())
            program = step.compile(state, setup.data.batches[0]).as_text()
            for number in range(3):
                state, outcome = step(state, setup.data.batches[number], number, 1e-3)
                outcomes.append([setup.objective.means(outcome.terms)["loss"], outcome.gradient_norm])
            results.append(outcomes)
        np.testing.assert_allclose(*results, rtol=1e-4, err_msg=name)
        assert "all-reduce" in program and "all-gather" not in program, name
        print(name, len(devices))


class StepTest(absltest.TestCase):
    def test_eight_devices_give_the_loss_and_gradient_of_one_and_gather_no_rows(self):
        script = "from tests.training.step_test import compare_meshes; compare_meshes()"
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
        result = subprocess.run(
            [sys.executable, "-c", script], cwd=toy_run.ROOT, env=environment, capture_output=True, text=True
        )
        self.assertEqual(result.stdout.splitlines(), [f"{name} 8" for name in SHARDED], result.stderr)

    def test_a_step_that_is_not_finite_changes_nothing_and_none_copies_to_the_host(self):
        setup = recipes.new_setup("mlm_base", {"compute.precision": "bfloat16"})
        step, rows = setup.step(), setup.data.rows.take([-1, -1, *range(6)])
        state = step.start(setup.first_weights())
        with jax.transfer_guard("disallow"):
            after, outcome = step(state, rows, 0, 1e-3)
        self.assertTrue(outcome.applied)
        self.assertTrue(all(array.is_deleted() for array in state.weights.values()))

        scale = "encoder.final_norm.scale"
        broken = after._replace(weights=after.weights | {scale: after.weights[scale] * np.inf})
        before = jax.tree.map(np.array, broken)
        state, outcome = step(broken, rows, 1, 1e-3)
        self.assertFalse(outcome.applied)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before)
