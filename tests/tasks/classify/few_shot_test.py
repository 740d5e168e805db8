import dataclasses
import functools
import json
import random
import signal
import warnings

import numpy as np
import scipy.special
from absl.testing import absltest, parameterized

import mlm
from mlm.errors import UserError
from mlm.inference.pretrained import Pretrained
from mlm.models.architecture import HeadSpec
from mlm.models.model import ModelDef
from mlm.tasks.classify import few_shot, probe
from mlm.tasks.embed.objective import MEAN_POOLED
from tests import task_models, toy_run
from tests.hub.references import LABELS, auto_class, save_reference, torch, transformers
from tests.marks import needs_module, slow

LETTERS = {"early": "abcdef", "middle": "ijklmn", "late": "uvwxyz"}


def examples(count, seed, noise=False):
    rng, file, names = random.Random(seed), toy_run.scratch() / "rows.csv", list(LETTERS) * count
    texts = (" ".join(rng.choices(LETTERS[name], k=8)) for name in names)
    labels = rng.sample(names, len(names)) if noise else names
    file.write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(texts, labels, strict=True)))
    return file


@functools.cache
def sentence_model():
    loaded = task_models.loaded("bare").loaded
    weights = {name: x for name, x in loaded.weights.items() if name.startswith("encoder.")}
    Pretrained(dataclasses.replace(loaded, heads={"embed": MEAN_POOLED}, weights=weights)).export(
        out := toy_run.scratch()
    )
    return out


def train(data, workdir, *flags):
    settings = f"--config.init={sentence_model()}", f"--config.data.train={data}", f"--workdir={workdir}"
    return toy_run.command("--config=classify", *settings, *flags)


@functools.cache
def trained():
    result = train(data := examples(8, seed=0), workdir := toy_run.scratch())
    assert result.status == 0, result.err
    return data, workdir, result


class ProbeTest(absltest.TestCase):
    def test_it_is_scikit_learn_s_logistic_regression(self):
        rng = np.random.default_rng(0)
        labels = np.arange(40) % 3
        vectors = 5 + 0.1 * (rng.normal(size=(40, 6)) + np.eye(6)[labels])
        centred = vectors - vectors.mean(axis=0)
        inputs = np.hstack([centred / np.sqrt(np.square(centred).sum(axis=1).mean()), np.full((40, 1), 3)])
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # C is being renamed.
            peer = needs_module("sklearn.linear_model").LogisticRegression(
                C=20, fit_intercept=False, tol=1e-8
            )
            expected = peer.fit(inputs, labels).predict_proba(inputs)
        found = scipy.special.softmax(probe.fit_probe(vectors, labels, 3)(vectors), axis=1)
        np.testing.assert_allclose(found, expected, atol=5e-3)

    def test_the_temperature_undoes_overconfidence_and_stays_modest_without_errors(self):
        logits = (rng := np.random.default_rng(0)).normal(0, 2, (5_000, 4))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        self.assertAlmostEqual(probe.fit_temperature(3 * logits, labels), 3, delta=0.15)
        temperature = probe.fit_temperature(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4))
        self.assertAlmostEqual(scipy.special.expit(1 / temperature), 0.9, places=3)

    def test_folds_are_stratified_and_keep_copies_together(self):
        texts, labels = [f"text {n % 20}" for n in range(30)], np.arange(30) % 2
        folds = few_shot._folds(texts, labels.tolist(), 5)
        np.testing.assert_array_equal(folds[:10], folds[20:])
        np.testing.assert_array_equal(np.bincount(2 * folds[:20] + labels[:20]), [2] * 10)


class FewShotTest(parameterized.TestCase):
    def test_it_learns_from_every_example_and_reports_a_cross_validated_score(self):
        _, workdir, result = trained()
        self.assertRegex(result.err, r"all 24 examples\. Over 5 folds, cross-validated accuracy is \S+ ± ")
        model = mlm.load(workdir)
        self.assertGreater(model.metrics["cv_accuracy"], 0.8)
        self.assertGreater(model.evaluate(examples(20, seed=1))["accuracy"], 0.8)

    @slow
    def test_labels_that_are_noise_score_as_noise_and_give_no_confidence(self):
        train(
            data := examples(20, 0, noise=True),
            workdir := toy_run.scratch(),
            "--config.train.learning_rate=0.01",
        )
        model = mlm.load(workdir)
        self.assertGreater(model.evaluate(data)["accuracy"], 0.7)
        self.assertLess(model.metrics["cv_accuracy"], 0.5)
        self.assertLess(np.mean([each.score for each in model.predict_file(examples(20, 1))]), 0.5)

    @slow
    def test_a_stopped_run_resumes_to_the_same_bits(self):
        (data, unbroken, _), workdir, steps = trained(), toy_run.scratch(), iter(range(1, 1000))

        def stop_in_the_last_training(_, update, state):
            if next(steps) == 5 * few_shot.FEWEST_STEPS + 3:
                signal.raise_signal(signal.SIGTERM)
            return update(state)

        with toy_run.on_each_step(stop_in_the_last_training):
            self.assertIn("Saved step 3", train(data, workdir).err)
        self.assertEqual(train(data, workdir).status, 0)
        self.assertEqual(toy_run.weight_bytes(workdir), toy_run.weight_bytes(unbroken))
        self.assertIn("was cross-validated", train(data, workdir, "--extend", "--config.train.steps=60").err)
        self.assertIn("task.few_shot was", train(data, workdir, "--config.task.few_shot=false").err)

    def test_it_is_refused_where_it_cannot_apply(self):
        (data := toy_run.scratch() / "a.jsonl").write_text('{"text": "a", "label": ["x", "y"]}\n' * 2)
        result = train(data, toy_run.scratch(), "--config.task.few_shot=true")
        self.assertIn("needs examples of one text and one class", result.err)

    def test_eval_shows_the_confusion_matrix_and_the_surest_mistakes(self):
        data, flag = examples(10, 2, noise=True), f"--model={trained()[1]}"
        found = json.loads(toy_run.command("eval", flag, f"--data={data}", "--json").out)
        gold = [line.split(",")[1] for line in data.read_text().splitlines()[1:]]
        guesses, names = list(mlm.load(trained()[1]).predict_file(data)), sorted(LETTERS)
        expected = needs_module("sklearn.metrics").confusion_matrix(gold, [each.label for each in guesses])
        self.assertEqual([[found["confusion"][a].get(b, 0) for b in names] for a in names], expected.tolist())
        wrong = sorted(
            (x.score for x, label in zip(guesses, gold, strict=True) if x.label != label), reverse=True
        )
        np.testing.assert_allclose([each["confidence"] for each in found["mistakes"]], wrong[:10], atol=1e-6)
        printed = toy_run.command("eval", flag, f"--data={data}").out
        self.assertRegex(printed, r"(?s)precision.*Confusion matrix.*Surest mistakes.*rows.csv, line")


class ExportTest(parameterized.TestCase):
    def classifier(self, variant, pooling):
        save_reference(source := toy_run.scratch(), variant, "", layer_norm_eps=1e-5)
        loaded, rng = mlm.load(source).loaded, np.random.default_rng(0)
        heads = {"classify": HeadSpec(outputs=3, labels=LABELS, pooling=pooling, norm=True)}
        shapes = ModelDef.of(loaded.architecture, heads).shapes
        weights = {
            n: loaded.weights.get(n, rng.normal(0, 0.5, x).astype(np.float32)) for n, x in shapes.items()
        }
        return Pretrained(dataclasses.replace(loaded, heads=heads, weights=weights))

    @parameterized.parameters(
        *((variant, "mean") for variant in ("bert", "roberta", "distilbert", "deberta_v3", "modernbert")),
        ("bert", "first"),
    )
    @slow
    def test_transformers_gives_the_same_probabilities(self, variant, pooling):
        model, texts = self.classifier(variant, pooling), ["a", "the ferry is late again"]
        model.export(out := toy_run.scratch())
        inputs = transformers.AutoTokenizer.from_pretrained(out)(texts, padding=True, return_tensors="pt")
        with torch.no_grad():
            theirs = auto_class("classify").from_pretrained(out)(**inputs).logits.softmax(dim=1)
        np.testing.assert_allclose(
            [[*each.scores.values()] for each in model.predict(texts)], theirs, atol=1e-4
        )

    def test_a_family_that_cannot_pool_is_sent_to_onnx(self):
        model = self.classifier("mpnet", "mean")
        with self.assertRaisesRegex(UserError, "--format=onnx"):
            model.export(toy_run.scratch())
        model.export(out := toy_run.scratch(), format="onnx")
        self.assertAlmostEqual(
            *(next(each.predict(["a b"])).score for each in (model, mlm.load(out))), places=4
        )


if __name__ == "__main__":
    absltest.main()
