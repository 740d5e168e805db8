import json
import signal

import jax
import numpy as np
from absl.testing import absltest

import mlm
from mlm.training.experiment import Experiment
from mlm.training.step import TrainStep
from mlm.workdir.directory import Workdir
from tests import toy_run
from tests.toy_run import STEPS

LONGER = {"train.steps": STEPS + 16}


def extend(workdir, changes=LONGER):
    return toy_run.command(*toy_run.flags(changes), f"--workdir={workdir}", "--extend")


class ExtendingTest(absltest.TestCase):
    def test_it_goes_on_with_its_optimiser_state_and_the_batches_that_come_next(self):
        workdir, seen, real = toy_run.copy(), [], TrainStep.__call__

        def spy(step, state, rows, number, *rest):
            counts = [int(x) for x in jax.tree.leaves(state.optimizer) if x.dtype == np.int32]
            seen.append((number, counts, np.asarray(rows["tokens"])))
            return real(step, state, rows, number, *rest)

        with absltest.mock.patch.object(TrainStep, "__call__", spy):
            result = extend(workdir)
        self.assertEqual(result.status, 0, result.err)
        batches = Experiment.of(toy_run.config()).data.batches
        self.assertEqual([number for number, _, _ in seen], list(range(STEPS, STEPS + 16)))
        for number, counts, tokens in seen:
            self.assertEqual(set(counts), {number})
            np.testing.assert_array_equal(tokens, batches[number]["tokens"])
        lines = toy_run.metrics(workdir)
        self.assertEqual(lines[:STEPS], toy_run.metrics(toy_run.unbroken()[0]))
        rates = [line["learning_rate"] for line in lines]
        self.assertEqual(max(rates[STEPS:]), max(rates[:STEPS]))
        self.assertLess(rates[-1], max(rates) / 4)
        self.assertEqual(mlm.load(workdir).metrics["step"], STEPS + 16)
        self.assertIn("finished its 40 steps", toy_run.train(workdir, LONGER).err)

    def test_a_stopped_extension_resumes_with_the_same_bits(self):
        mlm.train(toy_run.config(LONGER), unbroken := toy_run.copy(), extend=True)
        with toy_run.signalled(signal.SIGTERM, during=STEPS + 3):
            self.assertNotEqual(extend(stopped := toy_run.copy()).status, 0)
        self.assertEqual(extend(stopped).status, 0)
        self.assertTrue(toy_run.weight_bytes(stopped) == toy_run.weight_bytes(unbroken))

    def test_a_run_of_format_1_is_extended_under_its_own_rules_for_data(self):
        workdir = toy_run.copy()
        run = json.loads((workdir / "run.json").read_text())
        (workdir / "run.json").write_text(json.dumps(run | {"format_version": 1}))
        self.assertEqual(extend(workdir).status, 0)
        record = Workdir(workdir).record()
        self.assertEqual((record.config["data"]["version"], record.extended_from), (1, [STEPS]))

    def test_what_it_cannot_do_is_refused_and_changes_nothing(self):
        finished, unfinished = toy_run.copy(), toy_run.copy(up_to=16)
        before = (finished / "run.json").read_text()
        cases = {
            "add --extend": lambda: toy_run.train(finished, LONGER),
            "24 are done": lambda: extend(finished, {"train.steps": 20}),
            "masking.rate was": lambda: extend(finished, LONGER | {"masking.rate": 0.3}),
            "finish it with the old budget": lambda: extend(unfinished),
            "has none": lambda: extend(toy_run.scratch()),
        }
        for message, command in cases.items():
            with self.subTest(message):
                result = command()
                self.assertNotEqual(result.status, 0)
                self.assertIn(message, result.err)
        self.assertEqual((finished / "run.json").read_text(), before)


if __name__ == "__main__":
    absltest.main()
