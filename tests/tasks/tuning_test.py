import functools
import json
import shutil
import signal
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized
from safetensors.numpy import load_file, save_file

import mlm
from mlm.config import TASK_LENGTHS, architecture_of, override, resolve
from mlm.errors import UserError
from mlm.models.model import TOKEN_TABLE
from mlm.tasks.dataset import SAMPLES
from mlm.training import loop
from mlm.training.experiment import Experiment
from mlm.workdir.directory import Workdir
from tests import task_models, toy_run
from tests.hub import peer
from tests.hub.references import torch, transformers
from tests.marks import slow

MOODS = {"glad": "aaa", "sad": "zzz", "calm": "mmm"}
# Under these Adam's first step has the size of the rate.
BARE_ADAM = {"optimizer.weight_decay": 0, "optimizer.epsilon": 1e-12, "train.layer_decay": 0.5}


def table(labels, count=24):
    rows = (f"{MOODS.get(label, label)} is {n} of them,{label}\n" for n in range(count) for label in labels)
    (path := toy_run.scratch() / "rows.csv").write_text("text,label\n" + "".join(rows))
    return path


def settings(changes):
    usual = {"init": task_models.saved("single")[0], "data.train": table(MOODS, 48), "train.batch": 8}
    usual |= {"compute.precision": "float32", "train.steps": 12, "train.learning_rate": 0.01}
    return {key: str(value) for key, value in (usual | changes).items() if value is not None}


def train(workdir, changes=None):
    flags = (f"--config.{key}={text}" for key, text in settings(changes or {}).items())
    return toy_run.command("--config=classify", f"--workdir={workdir}", *flags)


def setup_of(changes):
    override(config := mlm.load_config("classify"), settings(changes))
    return Experiment.of(config)


@functools.cache
def finished():
    result = train(workdir := toy_run.scratch(), {"checkpoint.keep": 9, "checkpoint.every": 6})
    assert result.status == 0, result.err
    return workdir


def moved_by_one_step(changes):
    setup = setup_of(BARE_ADAM | changes)
    before, step = {name: np.array(x) for name, x in setup.first_weights().items()}, setup.step()
    state, _ = step(step.start(setup.first_weights()), setup.data.batches[0], 0, 1.0)
    return {name: abs(np.asarray(state.weights[name]) - x).max() for name, x in before.items()}


@slow
class DefaultRateTest(parameterized.TestCase):
    PUBLISHED = 5e-5 * 768 / toy_run.SHAPE["model.width"]
    TOKENS = toy_run.STEPS * 16 * 16

    def from_toy_run(self):
        return {"init": toy_run.unbroken()[0], "train.learning_rate": None}

    @parameterized.parameters((0, 1), (10**3, 8), (10**10 // 16, 2), (10**10, 1), (10**12, 1))
    def test_it_is_higher_the_less_a_model_is_known_to_have_read(self, tokens, factor):
        architecture = Workdir(toy_run.unbroken()[0]).record().architecture
        for name, expected in {"classify": factor, "mlm_base": 1}.items():
            override(config := mlm.load_config(name), {"init": "model", "data.train": "text"})
            rate = resolve(config, architecture, tokens).train.learning_rate
            self.assertAlmostEqual(rate, expected * self.PUBLISHED)

    def test_a_deep_post_norm_model_stays_near_the_rate_that_it_was_pretrained_at(self):
        override(config := mlm.load_config("bert:base"), {"data.train": "text"})
        config = resolve(config)
        (task := mlm.load_config("classify")).init = "model"
        rate = resolve(task, architecture_of(config, 100), 1_000).train.learning_rate
        self.assertBetween(rate / config.train.learning_rate, 1, 1.5)

    def test_an_export_is_tuned_at_the_rate_of_its_work_directory(self):
        toy_run.command("export", f"--model={toy_run.unbroken()[0]}", f"--out={(out := toy_run.scratch())}")
        self.assertEqual(mlm.load(out).loaded.pretraining_tokens, self.TOKENS)
        setup = setup_of(self.from_toy_run() | {"init": out})
        self.assertAlmostEqual(setup.config.train.learning_rate, 8 * self.PUBLISHED)

    def test_further_pretraining_adds_to_the_count_unless_the_model_came_from_elsewhere(self):
        toy_run.command("export", f"--model={toy_run.unbroken()[0]}", f"--out={(out := toy_run.scratch())}")
        save_file(load_file(out / "model.safetensors"), out / "model.safetensors")  # Without our metadata.
        for init, tokens in {toy_run.unbroken()[0]: self.TOKENS + 2 * 16 * 16, out: 0}.items():
            toy_run.train(workdir := toy_run.scratch(), {"init": init, "train.steps": 2})
            self.assertEqual(mlm.load(workdir).loaded.pretraining_tokens, tokens)

    @parameterized.parameters(8, 1)
    def test_a_run_resumes_at_its_rate_also_if_it_began_without_the_count(self, factor):
        changes = self.from_toy_run() | {"data.train": table(MOODS)}
        with toy_run.signalled(signal.SIGINT, during=3):
            train(
                workdir := toy_run.scratch(),
                changes | {"train.learning_rate": round(factor * self.PUBLISHED, 6)},
            )
        if factor == 1:
            recorded = json.loads((workdir / "run.json").read_text())
            del recorded["tokens_before"]
            (workdir / "run.json").write_text(json.dumps(recorded))
        self.assertIn("after step 3 of 12", train(workdir, changes).err)
        self.assertEqual(mlm.load(workdir).loaded.pretraining_tokens, self.TOKENS if factor > 1 else 0)


class HeadTest(absltest.TestCase):
    def test_a_head_keeps_its_weights_and_order_for_labels_of_the_same_names(self):
        setup = setup_of({})
        self.assertEqual(setup.heads["classify"].labels, ("Sad", "Calm", "Glad"))
        theirs = task_models.saved("single")[1].classifier.weight.detach()
        np.testing.assert_array_equal(setup.first_weights()["heads.classify.output.embedding"], theirs)

    def test_a_head_for_other_labels_is_replaced_with_a_notice(self):
        with self.assertLogs("mlm", "WARNING") as logs:
            setup = setup_of({"data.train": table(["yes", "no"])})
        self.assertIn(
            "replacing the classify head's output: it has Sad, Calm, Glad, and the data no, yes",
            logs.output[0],
        )
        self.assertEqual(setup.first_weights()["heads.classify.output.embedding"].shape, (2, 16))
        pooler = task_models.saved("single")[1].bert.pooler.dense.weight.detach().T
        np.testing.assert_array_equal(setup.first_weights()["heads.classify.dense.kernel"], pooler)

    def test_numbered_labels_count_through_a_heads_names(self):
        setup = setup_of({"data.train": table(["0", "1", "2"])})
        self.assertEqual(setup.heads["classify"].labels, ("Sad", "Calm", "Glad"))

    def test_an_unseen_held_out_label_is_found_before_training(self):
        with self.assertRaisesRegex(UserError, "line 3.*'cross'"):
            setup_of({"data.valid": table(["sad", "cross"])}).data.describe()


class UpdateTest(absltest.TestCase):
    def test_each_layer_down_learns_more_slowly(self):
        moved = moved_by_one_step({"train.layer_decay": 0.5})
        names = "heads.classify.bias", "encoder.blocks.0.ffn.up.kernel", "encoder.embeddings.norm.scale"
        np.testing.assert_allclose([moved[name] for name in names], [1, 0.25, 0.125], rtol=1e-3)

    def test_the_token_table_can_have_a_rate_of_its_own(self):
        moved = moved_by_one_step({"train.layer_decay": 1.0, "train.embedding_rate_factor": 4.0})
        np.testing.assert_allclose(
            [moved[TOKEN_TABLE], moved["encoder.embeddings.norm.scale"]], [4, 1], rtol=1e-3
        )

    def test_only_token_rows_in_the_batch_move(self):
        setup = setup_of(BARE_ADAM)
        before, step, rows = np.array(setup.first_weights()[TOKEN_TABLE]), setup.step(), setup.data.batches[0]
        state, _ = step(step.start(setup.first_weights()), rows, 0, 1.0)
        moved = np.flatnonzero((np.asarray(state.weights[TOKEN_TABLE]) != before).any(axis=1))
        self.assertEqual(moved.tolist(), np.unique(rows["tokens"][rows["segments"] > 0]).tolist())

    def test_a_frozen_body_stays_as_it_was(self):
        moved = moved_by_one_step({"train.freeze_body": True})
        self.assertEqual(
            {name for name in moved if moved[name]}, {name for name in moved if "heads." in name}
        )


class RunTest(absltest.TestCase):
    def test_a_resumed_run_equals_an_unbroken_one(self):
        shutil.copytree(finished(), workdir := toy_run.scratch() / "run")
        shutil.rmtree(workdir / "checkpoints" / "12")
        self.assertIn("Resuming", train(workdir).err)
        last = (toy_run.weight_bytes(each / "checkpoints" / "12") for each in (workdir, finished()))
        self.assertEqual(*last)
        self.assertIn("is not what it was", train(workdir, {"data.train": table(MOODS, 25)}).err)

    def test_the_work_directory_stands_for_its_best_checkpoint_with_or_without_its_metrics(self):
        with mock.patch.object(loop, "shortfall", side_effect=[1.0, 2.0]):
            train(workdir := toy_run.scratch(), {"checkpoint.every": 6})
        self.assertEqual(mlm.load(workdir).metrics["step"], 6)
        Workdir(workdir).metrics.unlink()
        self.assertEqual(mlm.load(workdir).metrics["step"], 6)
        self.assertEqual(toy_run.weight_bytes(workdir), toy_run.weight_bytes(workdir / "checkpoints" / "6"))

    def test_too_few_examples_are_all_trained_on_and_give_no_score(self):
        result = train(workdir := toy_run.scratch(), {"data.train": table(MOODS, 11), "checkpoint.every": 6})
        self.assertIn("is step 12, which has no held-out figures", result.err)
        self.assertEqual(Workdir(workdir).record().data["documents"], 33)

    def test_too_few_named_examples_mark_their_score_and_pick_no_checkpoint(self):
        (few := toy_run.scratch() / "few.csv").write_text("text,label\naaa,glad\nzzz,sad\n")
        with mock.patch.object(loop, "shortfall", side_effect=[1.0, 2.0]):
            result = train(workdir := toy_run.scratch(), {"data.valid": few, "checkpoint.every": 6})
        self.assertRegex(result.err, "is step 12, with held-out .*only 2 different examples")
        mlm.load(workdir).export(out := toy_run.scratch())
        self.assertNotIn("Held-out accuracy", (out / "README.md").read_text())

    def test_a_run_that_kept_its_columns_only_among_its_settings_gives_them_to_its_head(self):
        shutil.copytree(finished(), workdir := toy_run.scratch() / "run")
        config, record = (json.loads((workdir / name).read_text()) for name in ("config.json", "run.json"))
        config["data"]["column"] = "title"
        del record["heads"]["classify"]["reading"]
        (workdir / "config.json").write_text(json.dumps(config))
        (workdir / "run.json").write_text(json.dumps(record | {"format_version": 1}))
        mlm.load(workdir).export(out := toy_run.scratch())
        self.assertEqual(mlm.load(out).loaded.heads["classify"].reading, (("column", "title"),))

    def test_a_run_and_its_export_remember_columns_and_numbering(self):
        def rows(name, *order):
            cells = [
                {"text": "mmm", "post": f"{x} is {n}", "y": y} for n in range(24) for y, x in enumerate("za")
            ]
            lines = [",".join(order), *(",".join(str(row[key]) for key in order) for row in cells)]
            (path := toy_run.scratch() / name).write_text("\n".join(lines))
            return path

        first, swapped = rows("a.csv", "text", "post", "y"), rows("b.csv", "y", "post", "text")
        changes = {"data.train": first, "data.column": "post", "data.label_column": "y"}
        changes["data.labels"] = "glad,sad,calm"
        self.assertEqual(train(workdir := toy_run.scratch(), changes | {"train.steps": 1}).status, 0)
        (model := mlm.load(workdir)).export(out := toy_run.scratch() / "export")
        expected = model.evaluate(first, column="post", labels="glad,sad,calm")
        for other in ({"column": "text"}, {"labels": "sad,calm,glad"}):
            self.assertNotEqual(model.evaluate(first, **other)["loss"], expected["loss"])
        for each in (model, mlm.load(out)):
            self.assertEqual(each.evaluate(swapped), expected)

    def test_the_export_predicts_the_same_in_transformers(self):
        (model := mlm.load(finished())).export(out := toy_run.scratch())
        theirs = peer.load_strictly(transformers.AutoModelForSequenceClassification, out)
        with torch.no_grad():
            logits = theirs(
                **transformers.AutoTokenizer.from_pretrained(out)("aaa is 3", return_tensors="pt")
            ).logits
        for name, score in next(model.predict(["aaa is 3"])).scores.items():
            self.assertAlmostEqual(
                score, logits[0].softmax(0)[theirs.config.label2id[name]].item(), delta=1e-5
            )


@slow
class SampleTest(parameterized.TestCase):
    @parameterized.parameters(name for name in TASK_LENGTHS if name != "embed_adapt")  # It has no sample.
    def test_each_config_learns_its_sample_and_exports(self, name):
        config, valid = mlm.load_config(name), next((SAMPLES / name).glob("valid.*"))
        override(config, {"train.steps": "90", "model.width": "64", "checkpoint.every": "45"})
        config.model.layers = 2 if name == "answer" else 1  # With one it only just learns to answer.
        trained = mlm.train(config, toy_run.scratch())
        trained.export(out := toy_run.scratch())
        figure, least = {
            "classify": ("accuracy", 0.75),
            "tag": ("f1", 0.8),
            "answer": ("f1", 0.3),
            "text_to_text": ("exact_match", 0.3),
            "embed": ("ndcg_at_10", 0.6),
            "clip_text": ("text_to_image_recall_at_5", 0.6),
        }[name]
        metrics = (model := mlm.load(out)).evaluate(valid)
        self.assertGreater(metrics[figure], least)
        self.assertAlmostEqual(metrics[figure], trained.metrics[f"valid_{figure}"], delta=0.04)
        if name != "clip_text":  # It is used by `embed`.
            self.assertLen(list(model.predict_file(valid)), metrics["examples"])


if __name__ == "__main__":
    absltest.main()
