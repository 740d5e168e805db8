import contextlib
import json
import shutil
import signal
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.analysis.plan import NamedMesh
from mlm.config import override, resolve, scale_of
from mlm.errors import UserError
from mlm.objectives.text_data import Texts
from mlm.runtime.devices import ACCELERATORS
from mlm.runtime.mesh import Mesh
from mlm.training import run, sizing
from tests import toy_run

LAPTOP = 5e11  # FLOP/s in one large product.


def config_of(name, typed):
    override(config := mlm.load_config(name), {"data.train": "text.txt"} | typed)
    return config


def text_of(tokens):
    return mock.Mock(Texts, rough_tokens=lambda: tokens)


def at_speed(flops):
    return mock.patch.object(sizing, "measure_flops", return_value=flops)


def sized(typed, name="mlm_fast", text=1e12, mesh=None):
    with at_speed(LAPTOP):
        return resolve(sizing.with_size(config_of(name, typed), text_of(text), mesh or Mesh()))


class AutoTest(parameterized.TestCase):
    def test_a_longer_budget_never_gets_a_smaller_model_vocabulary_or_batch(self):
        chosen = [sized({"train.minutes": str(3**power / 10)}) for power in range(16)]
        for read in (lambda c: c.model.width, lambda c: scale_of(c).vocabulary):
            self.assertEqual(values := list(map(read, chosen)), sorted(values))
        self.assertEqual((chosen[0].model.width, chosen[-1].model.width), (128, 1024))
        self.assertLess(chosen[0].train.batch, chosen[-1].train.batch)

    def test_ten_minutes_on_a_laptop_with_no_size_build_a_small_model(self):
        config = sized({"train.minutes": "10"})
        self.assertEqual((config.size, config.model.layers, config.model.width), ("auto", 3, 192))

    @parameterized.parameters(("2", 128), ("20", 192))
    def test_it_takes_the_shape_that_measured_best_on_two_slow_cores(self, minutes, width):
        with at_speed(1.6e11):
            config = sizing.with_size(config_of("mlm_fast", {"train.minutes": minutes}), text_of(2e7), Mesh())
        self.assertEqual(config.model.width, width)

    def test_little_text_keeps_the_model_small(self):
        self.assertEqual(sized({"train.minutes": "1e4"}, text=3e6).model.width, 256)

    def test_settings_outrank_it_and_the_batch_divides_among_devices_and_microbatches(self):
        typed = {"train.minutes": "10", "model.width": "384", "train.micro_batch": "15"}
        config = sized(typed, mesh=NamedMesh([ACCELERATORS["h100"]] * 3))
        self.assertEqual((config.model.width, config.train.batch % 15), (384, 0))

    @parameterized.parameters(
        ("mlm_fast", {"train.tokens": "1e6"}), ("mlm_fast:base", {"train.minutes": "1"})
    )
    def test_it_is_implied_only_by_minutes_without_a_size(self, name, typed):
        self.assertEqual(sized(typed, name).size, "base")

    @parameterized.parameters({"train.steps": "10"}, {"train.minutes": "1", "init": "model"})
    def test_it_needs_a_new_model_and_a_budget_of_time_or_tokens(self, **typed):
        with self.assertRaisesRegex(UserError, "the size auto"):
            sized(typed, "mlm_fast:auto")

    def test_a_run_resumes_in_its_own_size_on_a_faster_machine(self):
        changes = {"train.steps": None, "train.minutes": 1, "train.batch": None}
        flags = [f"--config.{key}={text}" for key, text in toy_run.settings(changes).items()]
        flags += ["--config=mlm_base", f"--workdir={(workdir := toy_run.scratch())}"]
        four_steps = mock.patch("mlm.training.budget.settle", return_value=4)
        with at_speed(1e6), four_steps, toy_run.signalled(signal.SIGINT, during=2):
            toy_run.command(*flags)
        with at_speed(1e15):
            self.assertIn("after step 2 of 4", toy_run.command(*flags).err)
        saved = json.loads((workdir / "config.json").read_text())
        self.assertEqual((saved["size"], saved["train"]["batch"]), ("auto", 16))

    @parameterized.parameters(
        ({"model.heads": "12"}, (3, 192)),
        ({"model.width": "768"}, (12, 768)),
        ({"mesh.tensor": "3"}, (3, 192)),
    )
    def test_the_shape_goes_with_what_is_set(self, typed, shape):
        model = sized(typed | {"train.minutes": "10"}).model
        self.assertEqual((model.layers, model.width), shape)

    def test_the_default_work_directory_is_named_for_it_unless_a_run_goes_on(self):
        def named(budget, extend=False, name="bert"):
            return run.default_workdir(config_of(name, {f"train.{budget}": "1"}), extend).name

        finished = toy_run.unbroken()[0]  # With a budget of steps.
        with contextlib.chdir(toy_run.scratch()):
            self.assertEqual(named("minutes", name="classify"), "classify-base")
            shutil.copytree(finished, "runs/bert-base")
            self.assertEqual([named("minutes"), named("minutes", True)], ["bert-auto", "bert-base"])
            shutil.copytree(finished, "runs/bert-auto")
            self.assertEqual([named("steps"), named("steps", True)], ["bert-base", "bert-auto"])


class WeeksTest(parameterized.TestCase):
    @parameterized.parameters(
        ("mlm_base", {}, 2e7, "about 17 days"),  # 40 epochs, at 5.9e8 FLOPs a token.
        ("mlm_base", {"train.epochs": "1"}, 2e9, "about 42 days"),
        ("mlm_base:tiny", {"train.tokens": "1e12"}, 1, ":auto after"),
    )
    def test_a_long_run_is_told_its_days_and_what_to_do(self, name, typed, text, expected):
        with at_speed(LAPTOP), mock.patch.object(sizing, "log") as log:
            sizing.warn_of_weeks(config_of(name, typed), text_of(text), Mesh())
        self.assertIn(expected, log.warning.call_args.args[0])

    @parameterized.parameters(("mlm_base", 1e5), ("mlm_base:mini", 1e12))
    def test_a_short_one_is_not(self, name, text):
        with at_speed(LAPTOP), mock.patch.object(sizing, "log") as log:
            sizing.warn_of_weeks(config_of(name, {}), text_of(text), Mesh())
        log.warning.assert_not_called()

    def test_it_is_said_before_a_tokenizer_is_trained(self):
        with at_speed(1e6), mock.patch.object(Texts, "tokenizer", side_effect=UserError("stop.")):
            result = toy_run.train(toy_run.scratch(), {"train.steps": 2e9})
        self.assertRegex(result.err, r"(?s)warning: this run would take about [\d,]+ days.*error: stop")


if __name__ == "__main__":
    absltest.main()
