import contextlib
import dataclasses
import functools
import json
import re
import shutil

import numpy as np
from absl.testing import absltest
from flax import nnx
from sklearn.metrics import accuracy_score

import mlm
from mlm.config import override
from mlm.errors import UserError
from mlm.inference.pretrained import Pretrained
from mlm.models.architecture import HeadSpec
from mlm.models.heads import LOG_SCALE
from mlm.models.model import weights_of
from mlm.tasks.clip_text.objective import LockedImage, projection_head
from mlm.tasks.dataset import SAMPLES
from mlm.training.experiment import Experiment
from tests import task_models, toy_run
from tests.hub.references import torch
from tests.marks import needs_module
from tests.task_files import jsonl

VALID = SAMPLES / "clip_text" / "valid.jsonl"
TEXTS = ["a red boat", "there is a blue tent in the snow.", "cup"]


def sample(part):
    records = [json.loads(line) for line in VALID.with_stem(part).read_text().splitlines()]
    return records, np.array([record.pop("image_vector") for record in records], np.float32)


def beside(records, vectors):
    """A file of records, and one of vectors that no setting names."""
    np.save((file := toy_run.scratch() / "pairs.jsonl").with_suffix(".npy"), vectors)
    file.write_text(jsonl(*records))
    return file


def config(changes=None):
    usual = {
        "init": task_models.saved("bare")[0],
        "data.train": beside(*sample("train")),
        "data.valid": VALID,
    }
    usual |= {"train.batch": 16, "train.steps": 12, "checkpoint.every": 6, "train.learning_rate": 0.02}
    usual |= {"compute.precision": "float32"}
    override(
        loaded := mlm.load_config("clip_text"), {k: str(x) for k, x in (usual | (changes or {})).items()}
    )
    return loaded


@functools.cache
def finished():
    return mlm.train(config(), workdir := toy_run.scratch() / "runs" / "clip"), workdir


@functools.cache
def exported():
    finished()[0].export(out := toy_run.scratch())
    return out


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class RunTest(absltest.TestCase):
    def test_the_temperature_is_learnt(self):
        logged = [line["temperature"] for line in toy_run.metrics(finished()[1]) if "temperature" in line]
        self.assertAlmostEqual(logged[0], 0.07, delta=1e-6)
        self.assertGreater(abs(logged[-1] - 0.07), 1e-3)

    def test_a_resumed_run_equals_an_unbroken_one_and_changed_vectors_are_noticed(self):
        shutil.copytree(finished()[1], workdir := toy_run.scratch() / "run")
        shutil.rmtree(workdir / "checkpoints" / "12")
        records, vectors = sample("train")
        vectors[100, 5] += 0.01
        with self.assertRaisesRegex(UserError, "data.train is not what it was"):
            mlm.train(config({"data.train": beside(records, vectors)}), workdir)
        mlm.train(config(), workdir)
        self.assertEqual(*(toy_run.weight_bytes(x / "checkpoints" / "12") for x in (workdir, finished()[1])))

    def test_an_image_is_held_out_with_all_its_captions(self):
        examples = LockedImage.read_data(config({"data.valid": ""}))
        self.assertLen(examples.valid, 40)
        self.assertNoCommonElements(
            *({x.image.digest for x in part} for part in (examples.train, examples.valid))
        )

    def test_vectors_of_another_width_are_refused(self):
        records, vectors = sample("valid")
        narrow = beside(records, vectors[:, :20])
        with self.assertRaisesRegex(
            UserError, "line 1: the image vector has 20 values, but the model's .* 24"
        ):
            finished()[0].evaluate(narrow)
        with self.assertRaisesRegex(UserError, "line 1: the image vector has 20 values"):
            Experiment.of(config({"data.valid": narrow})).data.describe()
        with self.assertRaisesRegex(UserError, "have 20 values, but init was trained for ones of 24"):
            Experiment.of(config({"init": exported(), "data.train": narrow, "data.valid": ""}))

    def test_training_goes_on_from_an_exports_projection_and_temperature(self):
        first = Experiment.of(config({"init": exported()})).first_weights()
        for name in (LOG_SCALE, "heads.embed.output.embedding"):
            np.testing.assert_array_equal(first[name], finished()[0].loaded.weights[name])

    def test_an_embedding_model_keeps_its_pooling_and_loses_a_dense_layer_that_does_not_fit(self):
        heads = {"embed": HeadSpec(outputs=0, pooling="first", dense_width=24, activation="tanh")}
        weights = {"heads.embed.dense.kernel": np.ones((16, 24))}
        start = dataclasses.replace(task_models.loaded("bare").loaded, heads=heads, weights=weights)
        with self.assertLogs("mlm", "WARNING"):
            self.assertEqual(
                projection_head(start, 24), HeadSpec(outputs=24, pooling="first", unit_length=True)
            )
        self.assertEmpty(start.weights)


class MeasureTest(absltest.TestCase):
    def test_recall_is_the_hit_rate_of_torchmetrics(self):
        hit_rate = needs_module("torchmetrics.functional.retrieval").retrieval_hit_rate
        (model, _), (records, vectors) = finished(), sample("valid")
        scores = torch.tensor(
            model.embed([x for record in records for x in record["captions"]]) @ unit(vectors).T
        )
        right = torch.arange(96)[:, None] // 2 == torch.arange(48)
        metrics = model.evaluate(beside(records + records[:9], np.vstack([vectors, vectors[:9]])))
        for way, sides in {"text_to_image": (scores, right), "image_to_text": (scores.T, right.T)}.items():
            for k in (1, 5, 10):
                expected = np.mean([hit_rate(*query, top_k=k) for query in zip(*sides, strict=True)])
                self.assertAlmostEqual(metrics[f"{way}_recall_at_{k}"], expected, delta=1e-6)
        self.assertAlmostEqual(metrics["mean_recall"], model.metrics["valid_mean_recall"])
        self.assertAlmostEqual(metrics["zero_shot_accuracy"], model.metrics["valid_zero_shot_accuracy"])

    def test_eval_takes_numbered_labels_with_names_and_templates(self):
        (model, workdir), (records, vectors) = finished(), sample("valid")
        names, templates = (
            ["yak", *sorted({record["label"] for record in records})],
            ["a {}", "{} on a beach"],
        )
        gold = [names.index(record["label"]) for record in records]
        classes = unit(sum(model.embed([each.format(name) for name in names]) for each in templates))
        flags = f"--labels={','.join(names)}", f"--templates={'|'.join(templates)}", "--json"
        file = beside([{"label": number} for number in gold], vectors)
        result = toy_run.command("eval", f"--model={workdir}", f"--data={file}", *flags)
        expected = accuracy_score(gold, (vectors @ classes.T).argmax(axis=1))
        self.assertEqual(json.loads(result.out), {"examples": 48, "zero_shot_accuracy": expected})

    def test_naming_labels_keeps_the_columns_of_training(self):
        (model, _), (records, vectors) = finished(), sample("valid")
        head = dataclasses.replace(model.loaded.heads["embed"], reading=(("pair_column", "mine"),))
        model = Pretrained(dataclasses.replace(model.loaded, heads=model.loaded.heads | {"embed": head}))
        both = [
            record | {"mine": vector.tolist(), "image_vector": (-vector).tolist()}
            for record, vector in zip(records, vectors, strict=True)
        ]
        (file := toy_run.scratch() / "both.jsonl").write_text(jsonl(*both))
        metrics = model.evaluate(file, labels=",".join(sorted({record["label"] for record in records})))
        self.assertAlmostEqual(metrics["mean_recall"], finished()[0].metrics["valid_mean_recall"])

    def test_templates_are_refused_where_they_would_do_nothing(self):
        with self.assertRaisesRegex(UserError, "add --task=clip_text"):
            task_models.loaded("bare").evaluate(VALID, templates="a {}")


class UseTest(absltest.TestCase):
    def test_the_export_is_a_sentence_transformers_model(self):
        theirs = needs_module("sentence_transformers").SentenceTransformer(str(exported()))
        np.testing.assert_allclose(theirs.encode(TEXTS), finished()[0].embed(TEXTS), atol=1e-5)
        scale = np.exp(finished()[0].loaded.weights[LOG_SCALE][0])
        self.assertIn(f"multiply cosines by {scale:.4g}", (exported() / "README.md").read_text())

    def test_the_tower_gives_the_vectors_of_embed_however_it_is_padded(self):
        for model, source in (finished(), (task_models.loaded("bare"), task_models.saved("bare")[0])):
            tower = mlm.TextTower(source)
            for length in (None, 40):
                vectors = nnx.jit(mlm.TextTower.__call__)(tower, *tower.tokenize(TEXTS, length=length))
                self.assertEqual(vectors.shape, (3, tower.width))
                np.testing.assert_allclose(vectors, model.embed(TEXTS), atol=1e-5)
        with self.assertRaisesRegex(UserError, "beyond the model's 48"):
            tower.tokenize(TEXTS, length=49)

    def test_the_example_in_the_docs_trains_every_part_of_the_tower(self):
        (code,) = re.findall(
            r"```python\n(.*?)```", (toy_run.ROOT / "docs/how-to/clip_text.md").read_text(), re.S
        )
        with contextlib.chdir(finished()[1].parents[1]):
            exec(code, names := {})
        self.assertLess(names["losses"][-1], np.log(3))  # No model that ignores the text gets below it.
        before, after = weights_of(mlm.TextTower(finished()[1])), weights_of(names["model"].text)
        # A key's bias adds the same to all of a query's scores, so it has no gradient.
        still = [
            name for name in before if np.array_equal(before[name], after[name]) and "key.bias" not in name
        ]
        self.assertEmpty(still)


if __name__ == "__main__":
    absltest.main()
