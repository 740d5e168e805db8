import functools
import json
import shutil
import signal
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.analysis.compare import Comparison, comparison, evaluators, variant
from mlm.analysis.compare.budget import Budget
from mlm.analysis.compare.ranking import ranked
from mlm.analysis.runs import Run
from mlm.analysis.suite_tasks import find_tasks
from mlm.cli.compare import described
from mlm.training.experiment import Setup
from tests import recipes, toy_run
from tests.marks import slow

TOY = "mlm_base:tiny"
TOKENS = f"--tokens={toy_run.SAVE_EVERY * 16 * 16}"


def command(workdir, *arguments, changes=None):
    settings = toy_run.flags({"train.steps": None} | (changes or {}))[1:]
    return toy_run.command("compare", *arguments, *settings, f"--workdir={workdir}")


def tasks(*names):
    folder = toy_run.scratch()
    for name in names:
        (folder / name).mkdir()
        for split in ("train", "dev"):
            (folder / name / f"{split}.tsv").write_text(
                "sentence\tlabel\n" + "the cat meows\t1\non red clay\t0\n" * 4
            )
    return folder


class RankingTest(absltest.TestCase):
    def test_a_lead_counts_from_the_tabulated_critical_value(self):
        # With deviations of 1 and three seeds a side, t is the gap over 0.8165, and 2.776 is critical.
        for gap, rivals in {2.26: ["low"], 2.28: []}.items():
            best, _ = ranked({"low": [0, 1, 2], "high": [gap, gap + 1, gap + 2]}, lowest_first=False)
            self.assertEqual((best.name, best.within_spread_of), ("high", rivals))

    def test_the_tables_say_what_the_seeds_can_tell(self):
        rankings = {
            "loss": ranked({"a": [5.0, 5.2], "b": [4.9, 5.1]}, lowest_first=True),
            "probe/rte": ranked({"a": [0.5, 0.5], "b": [0.5, 0.5], "c": [0.75, 0.75]}, lowest_first=False),
            "pairs": ranked({"a": [0.5], "b": [0.9]}, lowest_first=False),
        }
        costs = {name: {"steps": 10, "tokens": 20, "flops": 3e9, "minutes": 0.5} for name in "abc"}
        self.assertContainsInOrder(
            [
                "c 10 20 3e+09 0.5",
                "1. b 5.0000 0.1414 2 2. a 5.1000 0.1414 1",
                "masked-LM head: c. The lead over a is within the spread of seeds.",
                "Probe rte mean sd within the spread of 1. c 75.0 0.0 - 2. a 50.0 0.0 3",
                "The lead is beyond the spread of seeds.",
                "One seed has no spread",
                "not ranked: d.",
            ],
            " ".join(described(Comparison([0, 1], costs, rankings, ["d"])).split()),
        )


class MistakesTest(parameterized.TestCase):
    @parameterized.parameters(
        ([TOY], "give one budget"),
        ([TOY, TOKENS, "--minutes=1"], "give one budget"),
        ([TOY, "--flops=nan"], "finite number"),
        ([TOY, "--tokens=100"], "comes to 0.39 steps"),
        ([TOY, TOKENS, "--seeds=0"], "1 to 1,000 runs"),
        ([TOY, TOY, TOKENS], "named twice"),
        ([TOY, TOY, "masking.rate=0.15", TOKENS], "are the same recipe"),
        (["masking.rate=0.3", TOY, TOKENS], "follows no config"),
        ([TOY, "train.steps=5", TOKENS], "one budget"),
        ([TOY, TOKENS, "--vary=masking.rate"], "a key and its values"),
        ([TOY, TOKENS, "--vary=tokenizer.size=60,70"], "all recipes share tokenizer.size"),
        ([TOY, TOKENS, "--vary=masking.rate=0.2,2"], "masking.rate=2: masking.rate=2.0 must be between"),
        ([TOY, "classify", TOKENS], "classify: it fine-tunes"),
        ([TOY, "data.valid=", TOKENS], "hold out other rows"),
        ([TOY, TOY, f"data.valid={__file__}", TOKENS], "the same data.valid"),
        ([TOY, TOKENS, "--pairs=/no/such.jsonl"], "/no/such.jsonl"),
        ([TOY, TOKENS, "--tasks=rte"], "--tasks needs"),
    )
    def test_a_mistake_is_named_before_any_run(self, arguments, message):
        with mock.patch.object(variant, "run", side_effect=AssertionError):
            result = command(toy_run.scratch(), *arguments)
        self.assertEqual(result.status, 2)
        self.assertIn(message, result.err)

    def test_a_recipe_that_nothing_would_rank_is_named_before_any_run(self):
        with mock.patch.object(variant, "run", side_effect=mlm.UserError("begun")):
            result = command(toy_run.scratch(), TOY, "t5:tiny", TOKENS)
        self.assertRegex(result.err, "(?s)nothing ranks t5:tiny, for want.*begun")

    def test_a_mixture_is_measured_on_the_same_text_as_a_plain_recipe(self):
        changes = dict.fromkeys(("data.train", "data.valid"), recipes.corpus())
        with mock.patch.object(comparison, "_enter", side_effect=mlm.UserError("accepted")):
            result = command(toy_run.scratch(), TOY, TOY, "data.alpha=0.3", TOKENS, changes=changes)
        self.assertIn("accepted", result.err)


class BudgetTest(absltest.TestCase):
    def test_the_flops_that_a_run_logged_buy_its_steps(self):
        spent = Run(toy_run.unbroken()[0]).latest("flops")
        self.assertEqual(Budget("flops", spent).steps(Setup.of(toy_run.config())), toy_run.STEPS)

    def test_minutes_buy_steps_at_the_speed_of_the_compiled_program(self):
        clock = [0.0]

        def taking_a_second(_, update, state):
            clock[0] += 1 if clock[0] else 1_000  # The first call compiles.
            return state, None

        with toy_run.on_each_step(taking_a_second), mock.patch("mlm.analysis.compare.budget.time") as time:
            time.monotonic = lambda: clock[0]
            self.assertEqual(Budget("minutes", 2).steps(Setup.of(toy_run.config())), 120)


@slow
class ComparisonTest(absltest.TestCase):
    def test_it_resumes_after_a_move_and_measures_under_one_masking(self):
        arguments = [TOY, TOY, "masking.valid_rate=0.05", TOY, "train.learning_rate=3e38", "--seeds=1"]
        arguments += ["--json", TOKENS]
        with toy_run.signalled(signal.SIGINT, during=5):
            self.assertEqual(command(first := toy_run.scratch(), *arguments).status, 130)
        result = command(workdir := shutil.move(first, toy_run.scratch() / "moved"), *arguments)
        self.assertIn("after step 5", result.err)
        found = json.loads(result.out)
        self.assertEqual(found["diverged"], [f"{TOY} train.learning_rate=3e38"])

        # The two differ only in how they measure themselves, and the plain one does so by default.
        plain, other = (
            Run(workdir / f"mlm_base-tiny{end}/seed-0").latest("valid_loss")
            for end in ("", "-masking.valid_rate=0.05")
        )
        self.assertNotAlmostEqual(plain, other, places=3)
        self.assertSequenceAlmostEqual([x["mean"] for x in found["rankings"]["loss"]], [plain] * 2, places=4)

        with mock.patch.object(variant, "run", side_effect=AssertionError):
            self.assertEqual(json.loads(command(workdir, *arguments).out), found)
            self.assertIn("differ in the budget;", command(workdir, TOY, "--tokens=1e4").err)
            smaller = command(workdir, TOY, TOKENS, changes={"train.batch": 8})
            self.assertIn("differ in train.batch;", smaller.err)

    def test_seeds_and_yardsticks_can_be_added_later(self):
        workdir, folder = toy_run.scratch(), tasks("pets", "cats")
        (folder / "pairs.csv").write_text("good,bad\nthe cat meows .,cat the . meows\n")
        configs, options = {"toy": toy_run.config()}, {"tokens": 512, "seeds": 1}
        (before,) = mlm.compare(configs, workdir, **options).rankings["loss"]

        def suite(config, data, scratch, tasks, seeds):
            self.assertEqual((config.init, config.train.steps), (str(workdir / f"toy/seed-{config.seed}"), 7))
            return mock.Mock(**{"average.mean": {"pets": 0.5, "cats": 0.25}[tasks[0]] + config.seed / 4})

        options |= {"seeds": 2, "pairs": folder / "pairs.csv", "probes": folder, "probe_steps": 7}
        with mock.patch.object(evaluators, "suite", suite):
            rankings = mlm.compare(configs, workdir, **options).rankings
        self.assertEqual(rankings["loss"][0].values[0], before.mean)
        self.assertGreater(rankings["loss"][0].deviation, 0)
        self.assertEqual(rankings["probes"][0].values, [0.375, 0.625])
        self.assertLen(rankings["pairs"][0].values, 2)

    def test_a_probe_learns_its_task_and_leaves_the_model_without_the_head_for_a_loss(self):
        run, folder = toy_run.copy(), tasks("pets")
        probe = evaluators.Probe(folder, *find_tasks(folder), steps=12, length=16)
        with mock.patch.multiple(
            evaluators, files=mock.Mock(), suite=functools.partial(mlm.suite, keep=True)
        ):
            self.assertEqual(probe.measure(run, 0), 1)
        (tuned,) = run.parent.glob("*-probe-*/pets/seed-0")
        self.assertIsNone(evaluators.HeldOutLoss(mock.Mock(fingerprint=""), 16).measure(tuned, 0))


if __name__ == "__main__":
    absltest.main()
