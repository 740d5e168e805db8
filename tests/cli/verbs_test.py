import json
import shlex
from unittest import mock

from absl.testing import absltest, parameterized

from mlm import cli
from mlm.cli.train import BLANKS
from mlm.objectives import text_data as data
from tests import toy_run
from tests.toy_run import command


def model():
    return f"--model={toy_run.learnt()[0]}"


class VerbsTest(parameterized.TestCase):
    def json_of(self, *arguments):
        result = command(*arguments, "--json")
        self.assertEqual(result.status, 0, result.err)
        return json.loads(result.out)

    def test_help_lists_every_verb(self):
        result = command()
        self.assertEqual(result.status, 0)
        for verb in cli.VERBS:
            self.assertRegex(result.out, rf"\n  {verb} +\w")

    @parameterized.parameters(*cli.VERBS)
    def test_each_verb_has_help(self, verb):
        with self.assertRaises(SystemExit) as ended:
            command(verb, "--help")
        self.assertEqual(ended.exception.code, 0)

    def test_prepare_reports_the_text_and_training_reuses_its_work(self):
        text = toy_run.scratch() / "new.txt"
        text.write_text("\n".join(toy_run.sentences(100, seed=5)) + "\n")
        report = self.json_of("prepare", *toy_run.flags({"data.train": text}), "--workdir=unused")
        self.assertEqual((report["documents"], report["tokens"], report["unknown_share"]), (100, 700, 0))
        self.assertGreater(report["repeated_share"], 0.5)
        result = toy_run.train(toy_run.scratch(), {"data.train": text, "train.steps": 1})
        self.assertIn(f"Reusing the tokens in {report['store']}", result.err)
        self.assertIn("Reusing the tokenizer", result.err)

    def test_show_prints_rows_and_measures_the_shares(self):
        flags = toy_run.flags({"train.batch": 1024})
        shares = self.json_of("show", *flags)
        for name, share in {"chosen": 0.15, "masked": 0.8, "random": 0.1, "kept": 0.1}.items():
            self.assertAlmostEqual(shares[name], share, delta=0.015)
        printed = command("show", *flags, "--rows=8").out
        self.assertRegex(printed, r"\[CLS\] .*\[[a-z]+\]")
        self.assertNotIn("\x1b", printed)

    def test_tokenizer_trains_one_that_splits_text_and_that_a_run_can_use(self):
        out = toy_run.scratch() / "vocabulary"
        trained = self.json_of("tokenizer", f"--data={toy_run.texts()[0]}", f"--out={out}", "--kind=bpe")
        split = self.json_of("tokenizer", f"--model={out}", "the cat [MASK]")
        self.assertEqual((split["kind"], split["size"]), ("bpe", trained["size"]))
        self.assertEqual(split["pieces"][-1], "[MASK]")
        self.assertLen(split["ids"], 3)
        self.assertEqual(self.json_of("prepare", *toy_run.flags({"tokenizer.path": out}))["tokens"], 340 * 7)
        self.assertRegex(command("tokenizer", model(), "the cat").out, r"4-7 +cat\n")

    def test_fill_gives_a_list_of_candidates_for_each_mask(self):
        sound, colour = self.json_of("fill", model(), "the dog [MASK] on [MASK] snow .", "--top=3")
        self.assertEqual((sound[0]["token"], colour[0]["token"]), ("barks", "white"))
        self.assertLen(sound, 3)
        self.assertBetween(sound[0]["score"], 0.5, 1)
        unquoted = command("fill", model(), *["the", "cow", "[MASK]", "on", "red", "clay", "."]).out
        self.assertRegex(unquoted, r"^the cow \[MASK\] on red clay \.\n +moos \d+\.\d%, ")

    def test_eval_repeats_the_held_out_loss_of_training_from_a_file_of_any_format(self):
        metrics = self.json_of("eval", model(), f"--data={toy_run.texts()[1]}")
        last = toy_run.metrics(toy_run.learnt()[0])[-1]
        self.assertEqual(metrics["examples"], 150)
        self.assertAlmostEqual(metrics["loss"], last["valid_loss"], places=4)
        self.assertAlmostEqual(metrics["accuracy"], last["valid_accuracy"], places=4)

        table = toy_run.scratch() / "valid.csv"
        table.write_text("a,b\n" + "".join(f"no use,{line}\n" for line in toy_run.sentences(150, seed=1)))
        refused = command("eval", model(), f"--data={table}")
        self.assertEqual(refused.status, 2)
        cure = refused.err.split()[-1].replace("NAME.", "b")
        self.assertIn(f"{metrics['loss']:.4f}", command("eval", model(), f"--data={table}", cure).out)

    def test_with_no_corpus_it_demonstrates_and_suggests_commands_that_work(self):
        flags = toy_run.flags({"data.train": None, "data.valid": None, "train.steps": 2})
        self.enter_context(mock.patch.object(data, "demo_corpus", toy_run.texts))
        result = command(*flags, f"--workdir={toy_run.scratch() / 'a demo'}")
        self.assertEqual(result.status, 0, result.err)
        self.assertIn("this is a demonstration", result.err)
        self.assertEqual(result.out.splitlines()[::2], list(BLANKS))
        self.assertIn("--config.data.train=", result.err.splitlines()[-1])
        (suggested,) = (line for line in result.err.splitlines() if " fill --model" in line)
        words = shlex.split(suggested)
        self.assertEqual(command(*words[words.index("fill") :]).status, 0)


if __name__ == "__main__":
    absltest.main()
