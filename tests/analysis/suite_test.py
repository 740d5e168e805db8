import json
import signal
import types
from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.analysis import suite
from mlm.analysis.suite_tasks import find_tasks
from mlm.errors import UserError
from mlm.workdir.directory import Workdir
from tests import toy_run
from tests.marks import slow

GLUE = {
    "CoLA": ["train.tsv", "dev.tsv", "test.tsv"],
    "MNLI": ["train.tsv", "dev_matched.tsv", "dev_mismatched.tsv"],
    "MRPC": ["train.tsv", "dev.tsv", "dev_ids.tsv", "msr_paraphrase_train.tsv"],
    "STS-B": ["sts-train.csv.gz", "sts-dev.csv.gz", "._sts-dev.csv.gz"],
    "shards": ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "Validation.jsonl"],
    "text": ["train.txt", "valid.txt"],
    "twice": ["train.tsv", "train.csv", "dev.tsv"],
}


class Case(parameterized.TestCase):
    def setUp(self):
        self.data, self.workdir = Path(self.create_tempdir("data")), Path(self.create_tempdir("work"))
        for task, names in GLUE.items():
            (self.data / task).mkdir()
            for name in names:
                (self.data / task / name).write_text(name)

    def command(self, *flags, model="toy"):
        return toy_run.command(
            "suite", f"--model={model}", f"--data={self.data}", f"--workdir={self.workdir}", *flags
        )


class TasksTest(Case):
    def test_tasks_are_found_under_their_usual_names_and_other_folders_are_named(self):
        with self.assertLogs("mlm") as logs:
            tasks = find_tasks(self.data)
        found = {
            task.name: [Path(file).name for file in [*task.train.split(","), task.dev]] for task in tasks
        }
        self.assertEqual(found, {name: GLUE[name][: 3 if name == "shards" else 2] for name in list(GLUE)[:5]})
        self.assertRegex("".join(logs.output), "text has no train file.*twice has several train files")

    def test_a_named_task_must_be_one(self):
        self.assertEqual([task.name for task in find_tasks(self.data, ["stsb", "STS-B"])], ["STS-B"])
        for name, message in {"MRPX": "did you mean MRPC", "text": "no train file"}.items():
            with self.assertRaisesRegex(UserError, message):
                find_tasks(self.data, [name])


class BookkeepingTest(Case):
    """Training is a stand-in whose metrics follow from the task and the seed, and are best half-way."""

    def setUp(self):
        super().setUp()
        self.runs, self.stop_at, self.tokens = [], None, 1_000
        self.record = types.SimpleNamespace(uses_best=True, caveat="")
        self.enter_context(mock.patch.object(Workdir, "record", return_value=self.record))
        self.enter_context(mock.patch.object(suite, "run", self.train))
        self.enter_context(mock.patch.object(suite, "load_model", self.load))

    def load(self, name):
        return types.SimpleNamespace(fingerprint=name, pretraining_tokens=self.tokens)

    def train(self, config, directory):
        if len(self.runs) == self.stop_at:
            raise KeyboardInterrupt
        self.runs.append((task := Path(config.data.train).parent.name, config.seed))
        metrics = {"accuracy": 0.5 + config.seed / 10, "f1": 0.9, "matthews": 0.2}
        if task == "STS-B":
            metrics = {"pearson": 0.8, "spearman": 0.6} if config.seed else {}
        best = {"step": 1, "valid_score": 1} | {f"valid_{name}": value for name, value in metrics.items()}
        for step in "12":
            (directory / "checkpoints" / step).mkdir(parents=True)
        (directory / "metrics.jsonl").write_text(f'{json.dumps(best)}\n{{"step": 2, "valid_score": 0}}\n')

    def test_a_caveat_stays_with_the_metrics(self):
        self.record.caveat = "measured on only 2"
        for _ in range(2):
            self.assertIn("of CoLA were measured on only 2.", self.command("--tasks=cola", "--seeds=1").err)

    def test_the_table_has_glues_metrics_and_their_spread(self):
        table = self.command("--tasks=cola,mnli,mrpc,stsb", "--seeds=2").out
        self.assertEqual(
            [" ".join(line.split()) for line in table.splitlines()],
            [
                "task metric mean sd seed 0 seed 1",
                "CoLA matthews 20.0 0.0 20.0 20.0",
                "MNLI accuracy 55.0 7.1 50.0 60.0",
                "MRPC f1 90.0 0.0 90.0 90.0",
                "MRPC accuracy 55.0 7.1 50.0 60.0",
                "STS-B pearson 40.0 56.6 0.0 80.0",
                "STS-B spearman 30.0 42.4 0.0 60.0",
                "average 45.6 15.0 35.0 56.2",
            ],
        )
        self.assertEmpty(list(self.workdir.glob("*/*/checkpoints")))

    def test_it_goes_on_where_it_stopped_and_takes_more_seeds(self):
        self.stop_at = 3
        self.assertEqual(self.command("--tasks=cola,mnli", "--seeds=2").status, 130)
        self.stop_at = None
        results = json.loads(
            self.command("--tasks=cola,mnli", "--json", "--keep", "--config.log.every=5").out
        )
        self.assertEqual(self.runs, [(task, seed) for seed in range(3) for task in ("CoLA", "MNLI")])
        self.assertEqual(results["tasks"]["MNLI"]["accuracy"]["values"], [0.5, 0.6, 0.7])
        self.assertLen(list(self.workdir.glob("*/*/checkpoints")), 3)

    def test_metrics_of_other_settings_models_or_data_are_never_mixed_in(self):
        self.command("--tasks=cola", "--seeds=1")
        self.assertIn("differs in train.batch;", self.command("--config.train.batch=4").err)
        self.assertIn("differs in init;", self.command(model="other").err)
        self.tokens += 1
        self.assertIn("differs in pretraining_tokens;", self.command().err)
        self.tokens -= 1
        (self.data / "CoLA/dev.tsv").write_text("changed")
        self.assertIn("differs in data.valid;", self.command().err)
        (self.workdir / "CoLA/seed-0.json").write_text("[]")
        self.assertIn("seed-0.json is damaged", self.command().err)
        self.assertLen(self.runs, 1)

    @parameterized.parameters(
        ("--seeds=0", "from 1 to"),
        ("--config=tag", "objective=tag"),
        ("--config.data.valid=a.tsv", "sets data.train and data.valid"),
        ("--config.init=other", "two models"),
        ("--data=/no/such", "no folder"),
    )
    def test_a_mistake_is_named_before_any_run(self, flag, message):
        result = self.command(flag)
        self.assertEqual((result.status, self.runs), (2, []))
        self.assertIn(message, result.err)


@slow
class TrainingTest(Case):
    def test_a_run_that_was_stopped_resumes_and_scores_what_eval_finds(self):
        for split, seed in {"train": 0, "dev": 1}.items():
            rows = (f"{text}\t{int('cat' in text or 'dog' in text)}" for text in toy_run.sentences(96, seed))
            (self.data / f"MRPC/{split}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
        flags = ["--tasks=mrpc", "--seeds=1", "--keep", "--json", "--config.train.steps=12"]
        flags.append("--config.compute.precision=float32")
        model = toy_run.unbroken()[0]
        with toy_run.signalled(signal.SIGINT, during=5):
            self.assertEqual(self.command(*flags, model=model).status, 130)
        result = self.command(*flags, model=model)
        self.assertIn("Resuming", result.err)
        expected = mlm.load(self.workdir / "MRPC/seed-0").evaluate(self.data / "MRPC/dev.tsv")
        for name, spread in json.loads(result.out)["tasks"]["MRPC"].items():
            self.assertAlmostEqual(spread["mean"], expected[name])


if __name__ == "__main__":
    absltest.main()
