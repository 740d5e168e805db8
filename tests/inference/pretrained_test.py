import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl.testing import absltest

import mlm
from tests import toy_run


class PythonTest(absltest.TestCase):
    def test_train_does_on_any_thread_what_the_command_does_and_leaves_the_config_alone(self):
        config = toy_run.config()
        before = config.to_dict()
        with contextlib.chdir(toy_run.scratch()), ThreadPoolExecutor(1) as thread:
            model = thread.submit(mlm.train, config).result()
            weights = toy_run.weight_bytes(Path("runs/mlm_base-tiny"))
        self.assertTrue(weights == toy_run.weight_bytes(toy_run.unbroken()[0]))
        self.assertEqual(
            model.metrics["valid_loss"], toy_run.metrics(toy_run.unbroken()[0])[-1]["valid_loss"]
        )
        self.assertEqual(config.to_dict(), before)

    def test_a_mistake_raises(self):
        with self.assertRaisesRegex(mlm.UserError, "train.batch=0"):
            mlm.train(toy_run.config({"train.batch": 0}), toy_run.scratch())

    def test_an_earlier_checkpoint_loads_with_its_own_figures(self):
        workdir, _ = toy_run.unbroken()
        model = mlm.load(workdir / "checkpoints" / "8")
        self.assertEqual(model.metrics, toy_run.metrics(workdir)[7])
        figures = model.evaluate(toy_run.texts()[1])
        self.assertAlmostEqual(figures["loss"], model.metrics["valid_loss"], places=4)

    def test_text_too_short_to_measure_is_refused_and_never_given_a_loss_of_zero(self):
        (text := toy_run.scratch() / "unknown.txt").write_text("QQQ\n")
        with self.assertRaisesRegex(mlm.UserError, "too few"):
            mlm.load(toy_run.unbroken()[0]).evaluate(text)

    def test_another_length_measures_the_same_tokens(self):
        figures = mlm.load(toy_run.learnt()[0]).evaluate(toy_run.texts()[1], length=64)
        self.assertEqual((figures["examples"], figures["tokens"]), (150, 150 * 7))
        self.assertLess(figures["loss"], math.log(2))


if __name__ == "__main__":
    absltest.main()
