import jax
import numpy as np
from absl.testing import absltest

from tests import recipes


class StepTest(absltest.TestCase):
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


if __name__ == "__main__":
    absltest.main()
