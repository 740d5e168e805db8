import json
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.config import SIZES, override, resolve
from mlm.config.sizes import DEMONSTRATION
from mlm.errors import UserError
from mlm.objectives.packed_text import PackedText
from mlm.training import budget
from mlm.training.step import TrainStep
from tests import toy_run


def count(typed, rows_per_epoch=1_000):
    config = mlm.default_config("tiny")
    override(config, {"data.train": "text.txt", "data.length": "100", "train.batch": "10"} | typed)
    data = object.__new__(PackedText)  # The budget needs no text.
    data.config = config = resolve(config)
    data.steps_per_epoch, data.tokens_per_step = rows_per_epoch / 10, 1_000
    return budget.count_steps(config, data, by_the_clock=lambda seconds: int(seconds * 2))


class Clock:
    """Stands in for the time module, and moves only when it is told to."""

    now = 0.0

    def monotonic(self):
        return self.now


class CountTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"train.steps": "7"}, 7),
        ({"train.tokens": "1e6"}, 1_000),
        ({"train.tokens": "1001"}, 2),
        ({"train.tokens": "1"}, 1),
        ({"train.epochs": "2.5"}, 250),
        ({"train.epochs": "0.07"}, 7),  # 7.000000000000001 in floating point.
        ({"train.minutes": "1.5"}, 180),
    )
    def test_each_kind_of_budget_becomes_steps(self, typed, steps):
        self.assertEqual(count(typed), steps)

    def test_without_a_budget_a_small_corpus_is_not_repeated_for_ever(self):
        self.assertEqual(count({}), 40 * 100)
        self.assertEqual(count({}, rows_per_epoch=10**9), SIZES["tiny"].tokens // 1_000)
        self.assertEqual(count({"data.train": ""}), DEMONSTRATION.tokens // 1_000)

    def test_a_budget_that_overflows_the_step_number_is_refused(self):
        for typed in ({"train.tokens": "1e17"}, {"train.epochs": "1e308"}, {"train.minutes": "1e12"}):
            with self.subTest(str(typed)), self.assertRaisesRegex(UserError, "budget comes to more than"):
                count(typed)


class MinutesTest(absltest.TestCase):
    def timed(self, compiling, each):
        clock = self.enter_context(mock.patch.object(budget, "time", Clock()))
        pending = [compiling]

        def tick(step, update, state):
            clock.now += each
            return update(state)

        def compile_once(*arguments, real=TrainStep._await_compiler):
            clock.now += pending.pop() if pending else 0
            return real(*arguments)

        self.enter_context(toy_run.on_each_step(tick))
        self.enter_context(mock.patch.object(TrainStep, "_await_compiler", compile_once))
        return clock

    def test_minutes_become_a_saved_number_of_steps_and_timing_leaves_no_trace(self):
        clock, workdir = self.timed(compiling=30, each=1), toy_run.scratch()
        changes = {"train.steps": None, "train.minutes": 1, "checkpoint.every": 100}
        self.assertEqual(toy_run.train(workdir, changes).status, 0)
        self.assertBetween(clock.now, 54, 60)

        steps = json.loads((workdir / "run.json").read_text())["steps"]
        self.assertEqual(toy_run.train(by_steps := toy_run.scratch(), {"train.steps": steps}).status, 0)
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(by_steps))
        self.assertIn(f"finished its {steps} steps", toy_run.train(workdir, changes).err)

    def test_a_budget_that_compiling_uses_up_gives_one_step_and_a_warning(self):
        self.timed(compiling=300, each=1)
        result = toy_run.train(workdir := toy_run.scratch(), {"train.steps": None, "train.minutes": 1})
        self.assertEqual(toy_run.saved(workdir), [1])
        self.assertRegex(result.err, "warning: .*train.minutes")


if __name__ == "__main__":
    absltest.main()
