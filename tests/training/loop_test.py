import gzip
import json
import math
import struct
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from tensorboardX.proto.event_pb2 import Event, SessionLog

import mlm
from mlm import console
from mlm.objectives.evaluation import Evaluation
from mlm.training.costs import flops as costs
from tests import toy_run

POISONED = "encoder.final_norm.scale"


def poisoned(steps):
    """Makes the loss and gradient of those steps NaN, through a weight that is put right afterwards."""

    def intervene(step, update, state):
        if step not in steps:
            return update(state)
        sound = jnp.copy(state.weights[POISONED])
        state, outcome = update(state._replace(weights=state.weights | {POISONED: sound * jnp.nan}))
        return state._replace(weights=state.weights | {POISONED: sound}), outcome

    return toy_run.on_each_step(intervene)


def events(path):
    """Each record is its length, a checksum, an event and another checksum."""
    content, at = path.read_bytes(), 0
    while at < len(content):
        (size,) = struct.unpack_from("<Q", content, at)
        yield Event.FromString(content[at + 12 : at + 12 + size])
        at += size + 16


class ReportTest(absltest.TestCase):
    def test_every_step_has_a_line_and_every_save_a_held_out_loss(self):
        lines = toy_run.metrics(toy_run.unbroken()[0])
        self.assertEqual([line["step"] for line in lines], list(range(1, 25)))
        self.assertEqual([line["step"] for line in lines if "valid_loss" in line], [8, 16, 24])
        for line in lines:
            for name in ("loss", "tokens_per_s", "baseline_loss", "learning_rate", "gradient_norm"):
                self.assertGreater(line[name], 0)
            self.assertEqual(line["skipped_steps"], 0)

    def test_tensorboard_has_the_same_figures(self):
        workdir, _ = toy_run.unbroken()
        (path,) = workdir.glob("tensorboard/*tfevents*")
        written = [event for event in events(path) if event.summary.value]
        for event, line in zip(written, toy_run.metrics(workdir), strict=True):
            metrics = {"step": event.step} | {value.tag: value.simple_value for value in event.summary.value}
            self.assertEqual(metrics, {name: float(np.float32(value)) for name, value in line.items()})

    def test_a_resumed_run_averages_its_lines_and_tells_tensorboard_where_it_began(self):
        workdir = toy_run.copy(up_to=16)
        with mock.patch.object(console, "SECONDS_BETWEEN_PLAIN_LINES", 0):
            result = toy_run.train(workdir, {"log.every": 4})
        lines, each = toy_run.metrics(workdir)[16:], toy_run.metrics(toy_run.unbroken()[0])[16:20]
        self.assertEqual([line["step"] for line in lines], [20, 24])
        self.assertAlmostEqual(lines[0]["loss"], np.mean([line["loss"] for line in each]), delta=0.05)
        logged = [event for path in workdir.glob("tensorboard/*") for event in events(path)]
        self.assertCountEqual([e.step for e in logged if e.session_log.status == SessionLog.START], [0, 17])
        self.assertRegex(
            result.err,
            r"\nTraining: 20/24 steps, loss [\d.]+ \(baseline [\d.]+\), [\d,]+ tokens/s, "
            r"\S+ GFLOP/s, \S+ left\n",
        )
        self.assertNotIn("\r", result.err)
        self.assertEqual(result.out, "")

    def test_the_tiny_size_beats_the_baseline_which_is_the_entropy_of_the_words(self):
        workdir, result = toy_run.learnt()
        last = toy_run.metrics(workdir)[-1]
        # Three words of seven are fixed, two are one of six and two are one of five.
        entropy = (3 * math.log(7) + 2 * math.log(7 * 6) + 2 * math.log(7 * 5)) / 7
        self.assertAlmostEqual(last["baseline_loss"], entropy, delta=0.25)
        self.assertLess(last["valid_loss"], last["baseline_loss"] - 2)
        self.assertRegex(result.err, r"nats under the word-frequency baseline of \d")
        self.assertNotIn("little better", result.err)

    def test_a_run_at_the_baseline_and_repeated_text_are_both_pointed_out(self):
        result = toy_run.train(toy_run.scratch(), {"train.steps": 1, "train.learning_rate": 1e-9})
        self.assertIn("warning: the model does little better than word frequencies", result.err)
        self.assertRegex(result.err, r"warning: 9\d% of the text repeats")


class SpeedTest(absltest.TestCase):
    def test_the_arithmetic_is_about_six_times_the_weights_for_each_token(self):
        last = toy_run.metrics(toy_run.learnt()[0])[-1]
        self.assertNotIn("utilisation", last)
        layers = 2 * 12 * 128**2  # Kaplan et al. 2020, table 1. Padding adds, and the last layer takes away.
        self.assertBetween(last["flops_per_s"] / last["tokens_per_s"] / (6 * layers), 0.6, 1.4)

    def test_a_known_peak_gives_a_utilisation_and_a_trace_holds_the_steps_asked_for(self):
        workdir = toy_run.copy(up_to=16)
        with (
            mock.patch.object(costs, "peak_flops", return_value=1e12),
            mock.patch.object(console, "SECONDS_BETWEEN_PLAIN_LINES", 0),
        ):
            result = toy_run.train(workdir, {"log.profile": 2})
        for line in toy_run.metrics(workdir)[16:]:
            self.assertAlmostEqual(line["utilisation"], line["flops_per_s"] / 1e12)
        self.assertRegex(result.err, r"tokens/s, [\d.]+% utilisation")
        self.assertRegex(result.err, f"Traced steps 22 to 23.*xprof --logdir={workdir}/profiles/22")
        (trace,) = workdir.glob("profiles/22/**/*.trace.json.gz")
        traced = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        self.assertLen([event for event in traced if event.get("name") == "step"], 2)

    def test_running_out_of_memory_names_the_settings_that_would_help_in_python_too(self):
        def exhausted(*_):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

        with toy_run.on_each_step(exhausted), self.assertRaisesRegex(mlm.UserError, "train.micro_batch=8"):
            mlm.train(toy_run.config(), toy_run.copy(up_to=16))


class NotFiniteTest(absltest.TestCase):
    def test_a_bad_step_is_skipped_and_counted_across_a_restart_and_has_no_loss(self):
        workdir = toy_run.copy(up_to=8)
        with poisoned({10, 11}), toy_run.signalled(2, during=12):
            self.assertIn("warning: skipped a step", toy_run.train(workdir).err)
        with poisoned({24}):
            self.assertEqual(toy_run.train(workdir).status, 0)
        lines = toy_run.metrics(workdir)
        self.assertEqual([line["step"] for line in lines if "loss" not in line], [10, 11, 24])
        self.assertEqual([line["skipped_steps"] for line in lines], [0] * 9 + [1] + [2] * 13 + [3])
        self.assertTrue(all(np.isfinite(x).all() for x in jax.tree.leaves(mlm.load(workdir).loaded.weights)))

    def test_ten_bad_steps_in_a_row_stop_the_run(self):
        workdir = toy_run.copy(up_to=8)
        with poisoned(range(9, 25)):
            result = toy_run.train(workdir, {"checkpoint.every": 100})
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, "error: training has diverged.*train.learning_rate")
        self.assertEqual(toy_run.saved(workdir), [8])

    def test_weights_that_give_no_finite_loss_are_not_saved_when_the_run_is_stopped(self):
        def ruin(step, update, state):
            state, outcome = update(state)
            ruined = {POISONED: state.weights[POISONED] * jnp.inf} if step == 10 else {}
            return state._replace(weights=state.weights | ruined), outcome

        workdir = toy_run.copy(up_to=8)
        with toy_run.on_each_step(ruin), toy_run.signalled(2, during=12):
            result = toy_run.train(workdir)
        self.assertEqual(result.status, 2)
        self.assertIn("diverged", result.err)
        self.assertEqual(toy_run.saved(workdir), [8])


class SavingTest(absltest.TestCase):
    def test_a_slow_run_also_saves_by_the_clock_and_names_its_best_checkpoint(self):
        workdir = toy_run.copy(up_to=16)
        with mock.patch.object(Evaluation, "__call__", return_value={"loss": 9.0}):
            result = toy_run.train(workdir, {"checkpoint.minutes": 1e-9})
        self.assertEqual(toy_run.saved(workdir), [16, 23, 24])
        self.assertIn(f"--model={workdir}/checkpoints/16.", result.err)


if __name__ == "__main__":
    absltest.main()
