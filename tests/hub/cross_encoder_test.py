import json
import shutil
import sys

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.training.experiment import Experiment
from tests import task_models, teachers, toy_run
from tests.marks import needs_module

PAIRS = [("a cat", "it sat"), ("who", "the old mill by the sea"), ("no", "9")]
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"
OLD_ENTRY = "sbert_ce_default_activation_function"


def with_entries(entries, kind="number"):
    directory = shutil.copytree(task_models.saved(kind)[0], toy_run.scratch() / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | entries))
    return directory


def peer(directory, **options):
    library = needs_module("sentence_transformers")
    return library.CrossEncoder(str(directory), device="cpu", local_files_only=True, **options)


def scores(directory):
    found = mlm.load(directory).predict(PAIRS)
    return [list(each.scores.values()) if hasattr(each, "scores") else each.score for each in found]


class ActivationTest(parameterized.TestCase):
    def assert_agrees_before_and_after_an_export(self, directory):
        expected = peer(directory).predict(PAIRS)
        mlm.load(directory).export(out := toy_run.scratch())
        for found in (scores(directory), scores(out), peer(out).predict(PAIRS)):
            np.testing.assert_allclose(found, expected, atol=1e-5)

    @parameterized.parameters(
        ({OLD_ENTRY: SIGMOID}, "number"),
        ({OLD_ENTRY: SIGMOID, "sentence_transformers": {"activation_fn": IDENTITY}}, "number"),
        ({"sentence_transformers": {"version": "4.1.0"}}, "number"),
        ({"sentence_transformers": {"activation_fn": SIGMOID}}, "single"),
    )
    def test_the_config_is_read_as_sentence_transformers_reads_it(self, entries, kind):
        self.assert_agrees_before_and_after_an_export(with_entries(entries, kind))

    def test_the_newest_layout_has_its_own_file_and_a_prompt(self):
        options = {"prompts": {"ask": "q "}, "default_prompt_name": "ask"}
        model = peer(with_entries({OLD_ENTRY: SIGMOID}), activation_fn=task_models.torch.nn.Tanh(), **options)
        model.save(str(saved := toy_run.scratch()), create_model_card=False)
        mlm.load(saved).export(out := toy_run.scratch())
        for directory in (saved, out):
            np.testing.assert_allclose(scores(directory), model.predict(PAIRS), atol=1e-5)

    def test_a_regression_model_keeps_its_number_also_when_the_export_is_loaded_as_a_cross_encoder(self):
        directory, model, tokenizer = task_models.saved("number")
        expected = [model(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in PAIRS]
        mlm.load(directory).export(out := toy_run.scratch())
        for found in (scores(directory), peer(out).predict(PAIRS)):
            np.testing.assert_allclose(found, expected, atol=1e-5)

    def test_an_onnx_export_gives_the_scores_and_eval_measures_them(self):
        needs_module("onnxruntime")
        mlm.load(directory := with_entries({OLD_ENTRY: SIGMOID})).export(
            out := toy_run.scratch(), format="onnx"
        )
        expected = peer(directory).predict(PAIRS)
        np.testing.assert_allclose(scores(out), expected, atol=1e-5)
        rows = "".join(f"{a},{b},{score}\n" for (a, b), score in zip(PAIRS, expected, strict=True))
        (file := toy_run.scratch() / "scored.csv").write_text(f"sentence1,sentence2,score\n{rows}")
        metrics = mlm.load(out).evaluate(file)
        np.testing.assert_allclose([metrics["pearson"], metrics["loss"]], [1, 0], atol=1e-7)

    def test_a_student_keeps_it_and_fine_tuning_on_the_logits_drops_it(self):
        directory, config = with_entries({OLD_ENTRY: SIGMOID}), mlm.load_config("classify")
        pairs = [(f"cat {n}", "ox" * n) for n in range(1, 9)]
        rows = [f"{a},{b},{x}\n" for (a, b), x in zip(pairs, peer(directory).predict(pairs), strict=True)]
        for name, some in (("train", rows[:4]), ("valid", rows[4:])):
            (file := toy_run.scratch() / "rows.csv").write_text("sentence1,sentence2,score\n" + "".join(some))
            config.data[name] = str(file)
        config.train.batch, config.init = 4, str(directory)
        config.compute.precision = "float32"
        self.assertEqual(Experiment.of(config).heads["classify"].score_activation, "")
        config.teacher, config.model.dropout, config.model.attention_dropout = config.init, 0.0, 0.0
        setup = Experiment.of(config)  # The student is the teacher, whose scores are the labels.
        metrics = teachers.metrics(setup, setup.first_weights(), setup.data.batches[0])[1]
        self.assertAlmostEqual(metrics["label_loss"], 0, places=6)

    def test_the_fingerprint_is_that_of_the_logits(self):
        squashed = mlm.load(with_entries({OLD_ENTRY: SIGMOID})).loaded
        self.assertEqual(squashed.fingerprint, task_models.loaded("number").loaded.fingerprint)

    @parameterized.parameters("this.Sigmoid", "torch.nn.Softmax", "torch.nn.Softsign")
    def test_any_other_is_refused_and_not_imported(self, name):
        with self.assertRaisesRegex(mlm.UserError, f"config.json.*{name}.*Identity, Sigmoid, Tanh"):
            mlm.load(with_entries({OLD_ENTRY: name}))
        self.assertNotIn("this", sys.modules)


if __name__ == "__main__":
    absltest.main()
