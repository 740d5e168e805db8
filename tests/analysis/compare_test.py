import dataclasses
import functools
import json
import shutil
import signal
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.analysis import stored
from mlm.analysis.compare import comparison, evaluators, variant
from mlm.analysis.compare.comparison import with_objective
from mlm.analysis.compare.variant import Budget
from mlm.analysis.ranking import Comparison, ranked
from mlm.analysis.runs import Run
from mlm.analysis.suite_tasks import find_tasks
from mlm.cli.compare import described
from mlm.config import flatten, resolve
from mlm.objectives.text_data import Texts
from mlm.training.experiment import Experiment
from mlm.workdir.migrations import with_earlier_defaults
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


def costs(names):
    return {name: {"steps": 10, "tokens": 20, "flops": 3e9, "minutes": 0.5} for name in names}


class RankingTest(absltest.TestCase):
    def test_a_lead_counts_from_the_tabulated_critical_value(self):
        # With deviations of 1 and three seeds a side, t is the gap over 0.8165, and 2.776 is critical.
        for gap, rivals in {2.26: ["low"], 2.28: []}.items():
            best, _ = ranked({"low": [0, 1, 2], "high": [gap, gap + 1, gap + 2]}, lowest_first=False)
            self.assertEqual((best.name, best.within_spread_of), ("high", rivals))

    def test_the_table_says_what_the_seeds_can_tell(self):
        rankings = {
            "loss": ranked({"a": [5.0, 5.2], "b": [4.9, 5.1]}, lowest_first=True),
            "probe/rte": ranked({"a": [0.5, 0.5], "b": [0.6, 0.6], "c": [0.75, 0.75]}, lowest_first=False),
        }
        differences = {"masking.rate": {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}}
        self.assertContainsInOrder(
            [
                "Settings that differ c b a d masking.rate 0.3 0.2 0.1 0.4",
                "Variant tokens FLOPs minutes loss probe/rte c 20 3G 0.5 - *75.0±0.0",
                "b 20 3G 0.5 *5.000±0.141 60.0±0.0 a 20 3G 0.5 *5.100±0.141 50.0±0.0",
                "for want of a masked-LM head",
                "not ranked: d.",
            ],
            " ".join(described(Comparison([0, 1], costs("abc"), rankings, ["d"], differences)).split()),
        )

    def test_a_grid_with_long_names_and_many_probes_fits_80_columns(self):
        names = [f"mlm_base:tiny masking.rate=0.{n} optimizer.kind=[red]\x1b" for n in range(12)]
        standings = ranked({name: [n / 12, n / 11] for n, name in enumerate(names)}, lowest_first=False)
        rankings = dict.fromkeys(["loss", "pairs", *(f"probe/{n}" for n in range(9)), "probes"], standings)
        differences = {"masking.rate": {name: f"value-of-{n}" for n, name in enumerate(names)}}
        text = described(Comparison([0, 1], costs(names), rankings, [], differences))
        self.assertLessEqual(max(map(len, text.splitlines())), 80)
        self.assertStartsWith(text, "#1   mlm_base:tiny masking.rate=0.11 optimizer.kind=[red]\\x1b\n")
        self.assertContainsInOrder([f"value-of-{n}" for n in reversed(range(12))], text)

    def test_a_report_shows_the_ranking_with_names_as_text(self):
        shutil.copytree(toy_run.copy(up_to=0), (folder := toy_run.scratch()) / "a/seed-0")
        rankings = {"loss": ranked({"<b>": [5.0], "a": [4.0]}, lowest_first=True)}
        found = Comparison([0], costs(["<b>", "a"]), rankings, [], {"masking.rate": {"<b>": 0.1, "a": 0.2}})
        stored.write(folder / "comparison.json", dataclasses.asdict(found))
        page = mlm.report(folder, text=False).read_text(encoding="utf-8")
        self.assertContainsInOrder(["Ranking", ">a<", "4.000", "&lt;b&gt;", "5.000", "One seed", "0.2"], page)


class ObjectivesTest(parameterized.TestCase):
    def configs(self, *arguments):
        with mock.patch("mlm.cli.compare.compare", side_effect=mlm.UserError) as called:
            command(toy_run.scratch(), *arguments, TOKENS)
        return called.call_args.args[0]

    @parameterized.parameters(
        ("masked_lm", {}),
        ("my.module:Mine", {"objective": "my.module:Mine"}),
        ("spanbert", {"masking.unit": "span", "masking.random_by_frequency": True, "loss.span_boundary": 1}),
        ("electra", {"objective": "replaced_tokens", "masking.mask_share": 0.85, "masking.random_share": 0}),
    )
    def test_nothing_but_the_objective_changes(self, name, expected):
        base = toy_run.config()
        usual, changed = flatten(base), flatten(with_objective(base, name))
        self.assertEqual({key: value for key, value in changed.items() if value != usual[key]}, expected)
        self.assertEqual(flatten(base), flatten(toy_run.config()))

    def test_the_first_configs_objective_is_gone_and_typed_settings_hold(self):
        configs = self.configs("electra:tiny", "--objectives=masked_lm,spanbert", "--vary=masking.rate=0.3")
        self.assertEqual(list(configs), ["masked_lm masking.rate=0.3", "spanbert masking.rate=0.3"])
        for config in map(resolve, configs.values()):
            found = config.objective, config.masking.mask_share, config.masking.rate, config.model.norm_place
            self.assertEqual(found, ("masked_lm", 0.8, 0.3, "post"))

    def test_python_takes_one_config_and_its_objectives(self):
        with mock.patch.object(comparison, "_enter", side_effect=mlm.UserError) as entered:
            options = {"objectives": ["masked_lm", "electra"], "tokens": 512}
            self.assertRaises(mlm.UserError, mlm.compare, toy_run.config(), toy_run.scratch(), **options)
        found = {name: config.objective for name, config in entered.call_args.args[0].items()}
        self.assertEqual(found, {"masked_lm": "masked_lm", "electra": "replaced_tokens"})
        with self.assertRaisesRegex(mlm.UserError, "one config and a list of objectives"):
            mlm.compare(toy_run.config(), tokens=512)


class MistakesTest(parameterized.TestCase):
    @parameterized.parameters(
        ([TOY], "give one budget"),
        ([TOY, TOKENS, "--minutes=1"], "give one budget"),
        ([TOY, "--flops=nan"], "finite number"),
        ([TOY, "--tokens=100"], "comes to 0.39 steps"),
        ([TOY, TOKENS, "--seeds=0"], "1 to 1,000 runs"),
        ([TOY, TOY, TOKENS], "named twice"),
        ([TOY, TOY, "masking.rate=0.15", TOKENS], "are the same variant"),
        (["masking.rate=0.3", TOY, TOKENS], "follows no config"),
        ([TOY, "train.steps=5", TOKENS], "one budget"),
        ([TOY, TOKENS, "--vary=masking.rate"], "a key and its values"),
        ([TOY, TOKENS, "--vary=tokenizer.size=60,70"], "all variants share tokenizer.size"),
        ([TOY, TOKENS, "--vary=masking.rate=0.2,2"], "masking.rate=2: masking.rate=2.0 must be between"),
        ([TOY, "classify", TOKENS], "classify: it fine-tunes"),
        ([TOY, TOKENS, "--objectives=electro"], "did you mean electra?"),
        ([TOY, TOKENS, "--objectives=masked_lm,tag"], "tag: it fine-tunes"),
        ([TOY, TOKENS, "--objectives=distilbert"], "distilbert distils"),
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
    def test_a_stored_variant_from_before_its_recipe_had_an_informed_start_keeps_its_steps(self):
        root, config = toy_run.scratch(), toy_run.config({"model.learned_positions": True})
        shared = {"tokenizer": str(toy_run.unbroken()[0]), "budget": Budget("tokens", 512), "root": root}
        now = variant.Variant("toy", config, texts := Texts.of(config), **shared).settings
        then = {key: value for key, value in now.items() if key != "start.random"}
        then |= {"start.token_vectors": False, "start.gain": 1.0, "start.local_attention": False}
        (root / "toy").mkdir()
        (root / "toy/settings.json").write_text(json.dumps({"settings": then, "steps": 77, "length": 8}))
        (stored := variant.Variant("toy", config, texts, **shared)).settle()
        self.assertEqual(stored.steps, 77)

    def test_a_variant_of_mlm_fast_with_another_objective_keeps_its_earlier_whole_rows(self):
        config = with_objective(mlm.load_config("mlm_fast"), "electra")
        self.assertEqual(with_earlier_defaults(config, {}).data.sentences, 0.6)
        self.assertEqual(with_earlier_defaults(config, {"name": "mlm_fast"}).data.sentences, 0)
        self.assertEqual(with_objective(mlm.load_config("mlm_fast"), "bert").data.sentences, 0)

    def test_the_flops_that_a_run_logged_buy_its_steps(self):
        spent = Run(toy_run.unbroken()[0]).latest("flops")
        self.assertEqual(Budget("flops", spent).steps(Experiment.of(toy_run.config())), toy_run.STEPS)

    def test_minutes_buy_steps_at_the_speed_of_the_compiled_program(self):
        clock = [0.0]

        def taking_a_second(_, update, state):
            clock[0] += 1 if clock[0] else 1_000  # The first call compiles.
            return state, None

        with toy_run.on_each_step(taking_a_second), mock.patch("mlm.training.budget.time") as time:
            time.monotonic = lambda: clock[0]
            self.assertEqual(Budget("minutes", 2).steps(Experiment.of(toy_run.config())), 120)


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
        self.assertCountEqual(found["differences"], ["masking.valid_rate", "train.learning_rate"])
        self.assertEqual(list(found["differences"]["train.learning_rate"].values()), [2e-3, 2e-3, 3e38])
        self.assertEqual(dataclasses.asdict(Comparison.read(workdir)), found)

        # The two differ only in how they measure themselves, and the plain one does so by default.
        plain, other = (
            Run(workdir / f"mlm_base-tiny{end}/seed-0").latest("valid_loss")
            for end in ("", "-masking.valid_rate=0.05")
        )
        self.assertNotAlmostEqual(plain, other, places=3)
        self.assertSequenceAlmostEqual([x["mean"] for x in found["rankings"]["loss"]], [plain] * 2, places=4)

        with mock.patch.object(variant, "run", side_effect=AssertionError):
            self.assertEqual(json.loads(command(workdir, *arguments).out), found)
            self.assertIn("differs in the budget;", command(workdir, TOY, "--tokens=1e4").err)
            smaller = command(workdir, TOY, TOKENS, changes={"train.batch": 8})
            self.assertIn("differs in train.batch;", smaller.err)

    def test_seeds_and_evaluators_can_be_added_later(self):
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
        probe = evaluators.probe(folder, *find_tasks(folder), steps=12, length=16)
        with mock.patch.multiple(
            evaluators, files=mock.Mock(), suite=functools.partial(mlm.suite, keep=True)
        ):
            self.assertEqual(probe.measure(run, 0), 1)
        (tuned,) = run.parent.glob("*-probe-*/pets/seed-0")
        self.assertIsNone(evaluators.held_out_loss(mock.Mock(fingerprint=""), 16).measure(tuned, 0))


if __name__ == "__main__":
    absltest.main()
