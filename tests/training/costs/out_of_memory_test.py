import re

import jax.numpy as jnp
from absl.testing import absltest

from mlm.errors import UserError
from mlm.training.costs.footprint import explain_out_of_memory, remedies
from tests.training.planned import named, planned

ROOMY = {"train.batch": 48, "train.micro_batch": 24, "compute.precision": "float32", "data.length": 64}


def flags(setup):
    return dict(re.match(r"--config\.([\w.]+)=(\w+)", remedy).groups() for remedy in remedies(setup))


class OutOfMemoryTest(absltest.TestCase):
    def test_a_failed_allocation_names_the_settings(self):
        setup = planned("mlm_base:tiny", ROOMY)
        with self.assertRaisesRegex(UserError, r"(?s)out of memory.*micro_batch=12 \(now 24\)"):  # noqa: SIM117
            with explain_out_of_memory(setup):
                jnp.zeros(2**50).block_until_ready()

    def test_a_checkpoint_that_does_not_fit_is_not_called_damaged(self):
        setup = planned("mlm_base:tiny", ROOMY)
        with self.assertRaisesRegex(UserError, "These would help"), explain_out_of_memory(setup):
            raise UserError("cannot read the checkpoint") from ValueError("RESOURCE_EXHAUSTED: Out of memory")

    def test_a_full_disk_is_not_taken_for_it(self):
        with self.assertRaises(ValueError), explain_out_of_memory(planned("mlm_base:tiny", ROOMY)):
            raise ValueError("RESOURCE_EXHAUSTED: Failed to write: No space left on device")

    def test_the_advice_can_be_followed_and_is_not_given_twice(self):
        advice = flags(planned("mlm_base:tiny", ROOMY, named("l4", 8)))
        expected = {
            "train.micro_batch": "16",
            "compute.remat": "true",
            "mesh.shards": "8",
            "compute.precision": "bfloat16",
            "data.length": "32",
        }
        self.assertEqual(advice, expected)
        followed = planned("mlm_base:tiny", ROOMY | advice | {"train.micro_batch": 8}, named("l4", 8))
        self.assertEqual(flags(followed), {"mesh.tensor": "2", "data.length": "16"})

    def test_a_task_counts_examples_whatever_the_devices(self):
        setup = planned("classify:tiny", {"train.batch": 6, "train.micro_batch": 6}, named("t4", 8))
        self.assertEqual(flags(setup)["train.micro_batch"], "3")


if __name__ == "__main__":
    absltest.main()
