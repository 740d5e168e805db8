import json
from unittest import mock

from absl.testing import absltest

from mlm.runtime.mesh import Mesh
from mlm.training import footprint
from mlm.training.memory import MemoryModel
from mlm.training.setup import Setup
from tests import toy_run


def reserved(changes=None):
    setup = Setup.of(toy_run.config(changes))
    found = setup.step().compile(setup.data.batches[0]).memory_analysis()
    kept = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return kept + found.temp_size_in_bytes


class FootprintTest(absltest.TestCase):
    def test_for_a_device_at_hand_the_plan_has_what_the_compiler_reserves_for_the_real_run(self):
        setup = Setup.of(toy_run.config())
        setup.start.tokenizer.save(tokenizer := toy_run.scratch() / "tokenizer")
        result = toy_run.command("plan", *toy_run.flags({"tokenizer.path": tokenizer}), "--json")
        self.assertAlmostEqual(json.loads(result.out)["memory"]["total"] / reserved(), 1, delta=0.01)

    def fitted(self, changes=None, **options):
        """On a device that holds 4 rows at a time, though the estimate says that all 16 would just fit."""
        setup = Setup.of(toy_run.config(changes))
        self.assertEqual(setup.micro_batch, 16)
        self.compiled = self.enter_context(mock.patch("mlm.training.step.Step.compile"))
        with (
            mock.patch.object(Mesh, "memory_limit", 5 << 30),
            mock.patch.multiple(
                MemoryModel, is_small=lambda *_: False, room=lambda _, memory: memory.activations
            ),
            mock.patch.object(footprint, "reserved_bytes", lambda _: setup.micro_batch << 30),
        ):
            footprint.fitted_step(setup, **options)
        return setup.micro_batch

    def test_the_compiler_overrules_an_estimate_that_is_too_low(self):
        with self.assertLogs("mlm") as logs:
            self.assertEqual(self.fitted(), 4)
        self.assertIn("8 at a time would take 8.0 GiB; taking 4", logs.output[-1])

    def test_every_host_follows_the_one_with_the_least_room(self):
        theirs = iter([True, False, False, False, True])
        self.assertEqual(self.fitted(gather=lambda own: [own, next(theirs)]), 2)

    def test_a_micro_batch_that_was_set_stays(self):
        self.assertEqual(self.fitted({"train.micro_batch": 16}), 16)
        self.compiled.assert_not_called()


if __name__ == "__main__":
    absltest.main()
