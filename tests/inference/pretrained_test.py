import contextlib
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from absl.testing import absltest

import mlm
from mlm.text.tokenizers import coverage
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

    def test_the_library_leaves_the_process_as_it_found_it(self):
        # What the libraries beneath do as they are imported is theirs, so that comes first.
        script = f"""
import logging, os, signal, jax, orbax.checkpoint, mlm
logging.getLogger("mlm").setLevel(logging.ERROR)

def settings():
    levels = [logging.getLogger(name).level for name in ("mlm", "absl", "jax", "")]
    signals = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    return levels, signals, [*logging.root.handlers], dict(os.environ), dict(jax.config.values)

before = settings()
config = mlm.load_config("mlm_base:tiny")
mlm.config.override(config, {toy_run.settings()!r})
mlm.train(config, {str(toy_run.copy(up_to=16))!r})
assert settings() == before
"""
        result = subprocess.run(
            [sys.executable, "-c", script], cwd=toy_run.ROOT, capture_output=True, text=True
        )
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_a_mistake_raises(self):
        with self.assertRaisesRegex(mlm.UserError, "train.batch=0"):
            mlm.train(toy_run.config({"train.batch": 0}), toy_run.scratch())

    def test_an_earlier_checkpoint_loads_with_its_own_figures(self):
        workdir, _ = toy_run.unbroken()
        model = mlm.load(workdir / "checkpoints" / "8")
        self.assertEqual(model.metrics, toy_run.metrics(workdir)[7])
        metrics = model.evaluate(toy_run.texts()[1])
        self.assertAlmostEqual(metrics["loss"], model.metrics["valid_loss"], places=4)

    def test_text_too_short_to_measure_is_refused_and_never_given_a_loss_of_zero(self):
        (text := toy_run.scratch() / "unknown.txt").write_text("QQQ\n")
        model = mlm.load(toy_run.unbroken()[0])
        self.assertRaisesRegex(mlm.UserError, "become the unknown token", model.evaluate, text)
        with mock.patch.object(coverage, "MAX_UNKNOWN_SHARE", 1):  # Then it is read, and nothing is chosen.
            self.assertRaisesRegex(mlm.UserError, "too few", model.evaluate, text)

    def test_another_length_measures_the_same_tokens(self):
        metrics = mlm.load(toy_run.learnt()[0]).evaluate(toy_run.texts()[1], length=64)
        self.assertEqual((metrics["examples"], metrics["tokens"]), (150, 150 * 7))
        self.assertLess(metrics["loss"], math.log(2))


if __name__ == "__main__":
    absltest.main()
