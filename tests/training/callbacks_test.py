import signal
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.runtime.mesh import Mesh
from tests import toy_run, two_hosts
from tests.marks import slow

HERE = "tests.training.callbacks_test"
TEXT = "the cat [MASK] on green grass ."


def probe(step, metrics, model):
    metrics.clear()
    return {"valid_loss": model.fill(TEXT)[0][0].score} if step == 24 else None


def broken(step, metrics, model):
    if step in (18, 24):
        raise FileNotFoundError("no probe set")


def chatty(step, metrics, model):
    return "done"


class Recorder:
    def __init__(self, workdir, config):
        Recorder.last = self
        self.workdir, self.lines, self.closed = workdir, [], False
        config.train.learning_rate = 9.0

    def __call__(self, step, metrics, model):
        self.lines.append({"step": step} | metrics)
        if step == 16:
            self.kept = model

    def close(self):
        self.closed = True


def run(callbacks, workdir):
    return toy_run.train(workdir, {"callbacks": ",".join(f"{HERE}:{name}" for name in callbacks)})


def recorder():
    return mlm.plugins.find_plugin("callbacks", f"{HERE}:Recorder").last


class CallbacksTest(parameterized.TestCase):
    def test_they_see_each_line_and_the_model_of_its_step_and_change_no_bit(self):
        workdir, unbroken = toy_run.copy(up_to=8), toy_run.unbroken()[0]
        with mock.patch.object(Mesh, "fetch", autospec=True, side_effect=Mesh.fetch) as fetch:
            self.assertEqual(run(["probe", "Recorder"], workdir).status, 0)
        self.assertEqual(toy_run.weight_bytes(workdir), toy_run.weight_bytes(unbroken))
        seen, lines = recorder(), toy_run.metrics(workdir)
        self.assertEqual((seen.lines, seen.workdir, seen.closed), (lines[8:], workdir, True))
        self.assertEqual(lines[-1]["valid_loss"], toy_run.metrics(unbroken)[-1]["valid_loss"])
        self.assertEqual(lines[-1]["callback/valid_loss"], mlm.load(workdir).fill(TEXT)[0][0].score)
        # The weights were copied for the probe and for the model that was kept, and at no other line.
        self.assertLen(
            [call for call in fetch.call_args_list if "encoder.final_norm.scale" in call.args[1]], 2
        )
        then = mlm.load(unbroken / "checkpoints" / "16")
        self.assertIsInstance(seen.kept, type(then))
        self.assertEqual(seen.kept.loaded.fingerprint, then.loaded.fingerprint)

    def test_a_fault_is_raised_with_its_cause_once_the_run_is_saved(self):
        workdir = toy_run.copy(up_to=16)
        for saved in (19, 24):
            with self.assertRaisesRegex(RuntimeError, f"a callback failed. Saved step {saved} of") as caught:
                run(["Recorder", "broken"], workdir)
            self.assertIsInstance(caught.exception.__cause__, FileNotFoundError)
            self.assertEqual((toy_run.saved(workdir)[-1], recorder().closed), (saved, True))
        self.assertEqual(toy_run.weight_bytes(workdir), toy_run.weight_bytes(toy_run.unbroken()[0]))

    def test_on_a_signal_the_checkpoint_is_whole_before_they_are_called(self):
        workdir, saved = toy_run.copy(up_to=16), {}

        def note(_, step, metrics, model):
            saved[step] = toy_run.saved(workdir)[-1]

        with toy_run.signalled(signal.SIGTERM, during=18), mock.patch(f"{HERE}.Recorder.__call__", note):
            self.assertEqual(run(["Recorder"], workdir).status, 128 + signal.SIGTERM)
        self.assertEqual(saved, {17: 16, 18: 18})

    def test_a_result_that_is_no_metrics_is_refused(self):
        with self.assertRaises(RuntimeError) as caught:
            run(["chatty"], toy_run.copy(up_to=16))
        self.assertIn("chatty must return None, or numbers by name", str(caught.exception.__cause__))

    @parameterized.parameters(
        ("callbacks", "wanbd", "did you mean wandb"),
        ("callbacks", "math:pi", "must name a function or a class"),
        ("optimizer.kind", "optax:lino", "cannot be imported"),
        ("optimizer.kind", "lion", "is not known"),
        ("train.decay_shape", "absent_module:f", "cannot be imported"),
    )
    def test_a_wrong_name_is_refused_before_any_work(self, key, name, message):
        result = toy_run.train(workdir := toy_run.scratch() / "run", {key: name, "data.train": "absent.txt"})
        self.assertRegex(result.err, f"error: {key}={name} .*{message}")
        self.assertFalse(workdir.exists())

    @slow
    def test_the_first_of_two_hosts_gets_the_whole_model_and_a_fault_ends_both_after_a_save(self):
        workdir = toy_run.copy(up_to=16)
        flags = toy_run.flags({"callbacks": f"{HERE}:probe,{HERE}:broken", "mesh.shards": 2})
        first, second = two_hosts.command(*flags, "--config.log.every=4", f"--workdir={workdir}")
        self.assertIn("no probe set", first.err)
        self.assertNotIn(0, (first.status, second.status))
        self.assertEqual(toy_run.saved(workdir)[-1], 24)
        expected = mlm.load(workdir).fill(TEXT)[0][0].score
        np.testing.assert_allclose(toy_run.metrics(workdir)[-1]["callback/valid_loss"], expected, rtol=1e-5)


if __name__ == "__main__":
    absltest.main()
