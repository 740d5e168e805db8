import json
from unittest import mock

import jax
from absl.testing import absltest

from mlm.runtime.mesh import Mesh
from mlm.training.costs import footprint
from mlm.training.costs.memory import MemoryModel
from mlm.training.experiment import Experiment
from mlm.training.step import TrainStep
from tests import toy_run


def reserved(changes=None):
    setup = Experiment.of(toy_run.config(changes))
    found = setup.step().compile(setup.data.batches[0]).memory_analysis()
    kept = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return kept + found.temp_size_in_bytes


class FootprintTest(absltest.TestCase):
    def test_for_a_device_at_hand_the_plan_has_what_the_compiler_reserves_for_the_real_run(self):
        setup = Experiment.of(toy_run.config())
        setup.start.tokenizer.save(tokenizer := toy_run.scratch() / "tokenizer")
        result = toy_run.command("plan", *toy_run.flags({"tokenizer.path": tokenizer}), "--json")
        self.assertAlmostEqual(json.loads(result.out)["memory"]["total"] / reserved(), 1, delta=0.01)

    def fitted(self, changes=None, gibibytes=lambda rows: rows, **options):
        """On a device that holds 4 rows at a time, though the estimate says that all 16 would just fit."""
        setup = Experiment.of(toy_run.config(changes))
        self.assertEqual(setup.micro_batch, 16)
        self.compiled = self.enter_context(mock.patch.object(TrainStep, "compile", autospec=True))
        self.compiled.side_effect = lambda step, _: 16 // step._microbatches
        with (
            mock.patch.object(Mesh, "memory_limit", 5 << 30),
            mock.patch.multiple(
                MemoryModel, is_small=lambda *_: False, room=lambda _, memory: memory.activations
            ),
            mock.patch.object(footprint, "reserved_bytes", lambda rows: gibibytes(rows) << 30),
        ):
            return footprint.fit_to_memory(setup, **options)[0].micro_batch

    def test_the_compiler_overrules_an_estimate_that_is_too_low(self):
        with self.assertLogs("mlm") as logs:
            self.assertEqual(self.fitted(), 4)
        self.assertIn("8 at a time would take 8.0 GiB; taking 4", logs.output[-1])

    def test_every_host_follows_the_one_with_the_least_room(self):
        theirs = iter(
            [True, *[False] * 6, True]
        )  # Each round asks whether it fits, and then if it is in vain.
        self.assertEqual(self.fitted(gather=lambda own: [own, next(theirs)]), 2)

    def test_a_compiler_that_runs_out_of_memory_is_asked_again_with_fewer_rows(self):
        def refusing(rows):
            if rows > 2:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
            return rows

        self.assertEqual(self.fitted(gibibytes=refusing), 2)

    def test_rows_are_halved_only_while_that_saves_memory(self):
        self.assertEqual(self.fitted(gibibytes=lambda rows: max(rows, 8)), 8)

    def test_a_contrastive_task_is_planned_in_parts_that_its_rows_do_not_divide_into(self):
        flags = "--config=embed:tiny", "--config.model.layers=1", "--config.train.micro_batch=7", "--json"
        result = toy_run.command("plan", *flags)
        self.assertEqual((result.status, json.loads(result.out)["micro_batch"]), (0, 7))

    def test_a_micro_batch_that_was_set_stays(self):
        self.assertEqual(self.fitted({"train.micro_batch": 16}), 16)
        self.compiled.assert_not_called()


if __name__ == "__main__":
    absltest.main()
