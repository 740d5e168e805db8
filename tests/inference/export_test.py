"""ONNX exports as users meet them: written, refused, and given to the other verbs."""

import copy
import dataclasses
import functools
import importlib
import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
from absl.testing import absltest, parameterized
from onnxruntime.quantization import quantize_dynamic

import mlm
from mlm.config import TASK_LENGTHS
from mlm.errors import UserError
from mlm.hub.load import find_architecture, load_model
from mlm.hub.onnx import exporting, layers, quantising, session
from mlm.inference.pretrained import Pretrained
from mlm.models.architecture import HeadSpec
from mlm.pipeline.framing import Framer
from mlm.tasks.embed.objective import MEAN_POOLED
from tests import task_models, toy_run
from tests.hub import references

TEXTS = ["a cat", "no", "the quick brown fox, again and again and again, until it is cut short", "a dog"]


@functools.cache
def original(kind):
    if kind in task_models.KINDS:
        return task_models.loaded(kind)
    variant = {"masked_lm": "bert", "replaced": "electra", "generate": "t5"}[kind]
    references.save_reference(directory := toy_run.scratch(), variant, kind)
    return mlm.load(directory)


@functools.cache
def exported(kind):
    original(kind).export(out := toy_run.scratch() / "onnx", format="onnx")
    return out


def copy_of(kind):
    return shutil.copytree(exported(kind), toy_run.scratch() / "copy")


def with_head(kind, head, **changes):
    loaded = original(kind).loaded
    spec = dataclasses.replace(loaded.heads.get(head, MEAN_POOLED), **changes)
    return Pretrained(dataclasses.replace(loaded, heads={head: spec}))


@functools.cache
def with_an_outlier():
    """One unit is huge and unread, so rounding beside it wipes out the other units of its layer."""
    loaded = original("tag").loaded
    weights = {name: np.array(weight) for name, weight in loaded.weights.items()}
    weights["encoder.blocks.0.ffn.up.bias"][0], weights["encoder.blocks.0.ffn.down.kernel"][0] = 1e4, 0
    return Pretrained(dataclasses.replace(loaded, weights=weights))


def written(name, text):
    (file := toy_run.scratch() / name).write_text(text)
    return file


class SameResultsTest(parameterized.TestCase):
    def assert_same(self, found, expected):
        if dataclasses.is_dataclass(expected):
            found, expected = vars(found), vars(expected)
        if isinstance(expected, dict):
            self.assertEqual(found.keys(), expected.keys())
            found, expected = [found[key] for key in expected], list(expected.values())
        if isinstance(expected, list):
            for pair in zip(found, expected, strict=True):
                self.assert_same(*pair)
        elif isinstance(expected, float):
            self.assertAlmostEqual(found, expected, delta=1e-4)
        else:
            self.assertEqual(found, expected)

    @parameterized.parameters("single", "tag", "answer", "replaced")
    def test_predict(self, kind):
        inputs = [("who?", text) for text in TEXTS] if kind in ("single", "answer") else TEXTS
        models = mlm.load(exported(kind)), original(kind)
        self.assert_same(*(list(model.predict(inputs)) for model in models))

    def test_a_pair_keeps_robertas_two_separators(self):
        loaded = original("single").loaded
        (tokenizer := copy.copy(loaded.tokenizer)).separators = 2
        model = Pretrained(dataclasses.replace(loaded, tokenizer=tokenizer))
        model.export(out := toy_run.scratch(), format="onnx")
        self.assert_same(*(list(each.predict([("who?", "a cat")])) for each in (mlm.load(out), model)))

    def test_a_head_keeps_its_reading_prefix_and_activation(self):
        reading = (("column", "query"), ("pair_column", "passage"), ("label_kind", "number"))
        model = with_head("number", "classify", reading=reading, prefix="is ", score_activation="sigmoid")
        model.export(out := toy_run.scratch(), format="onnx")
        self.assertEqual(mlm.load(out).loaded.heads, model.loaded.heads)
        self.assert_same(*(list(each.predict([("who?", "a cat")])) for each in (mlm.load(out), model)))

    def test_an_embedder_keeps_both_prefixes(self):
        model = with_head("bare", "embed", prefix="query ", document_prefix="passage ")
        model.export(out := toy_run.scratch(), format="onnx")
        for query, prefix in (True, "query "), (False, "passage "):
            expected = mlm.load(exported("bare")).embed([prefix + "a cat"])
            np.testing.assert_allclose(mlm.load(out).embed(["a cat"], query=query), expected, atol=1e-6)

    def test_an_earlier_export_keeps_its_columns(self):
        manifest = json.loads((file := copy_of("single") / "export.json").read_text())
        del manifest["heads"]["classify"]["reading"]
        file.write_text(json.dumps(manifest | {"columns": {"column": "english"}}))
        model, data = mlm.load(file.parent), written("two.csv", "text,english\nun chat,a cat\n")
        self.assertEqual(model.loaded.heads["classify"].reading, (("column", "english"),))
        self.assert_same(list(model.predict_file(data)), list(model.predict(["a cat"])))

    def test_the_manifest_and_the_tower_cut_texts_where_embed_does(self):
        with mock.patch.dict(TASK_LENGTHS, embed=20):
            model = Pretrained(original("bare").loaded)
            model.export(out := toy_run.scratch(), format="onnx")
            self.assertEqual(model.embedder.task.framer.length, 20)
            self.assertEqual(mlm.TextTower(task_models.saved("bare")[0]).length, 20)
        self.assertEqual(json.loads((out / "export.json").read_text())["max_length"], 20)

    def test_telemetry_is_off_in_a_runtime_that_was_imported_earlier(self):
        with mock.patch.object(session.onnxruntime, "disable_telemetry_events") as disable:
            mlm.load(exported("bare")).embed(["a"])
        disable.assert_called()

    def test_many_batches_come_back_in_order(self):
        texts = ["ab" * (number * 7 % 20) for number in range(60)]
        model = mlm.load(exported("bare"))
        with mock.patch.object(session, "_cores", return_value=2):
            together = model.embed(texts)
        np.testing.assert_allclose(together, np.vstack([model.embed([text]) for text in texts]), atol=1e-5)

    def test_a_pretrained_model_fills_and_embeds(self):
        models = mlm.load(exported("masked_lm") / "model.onnx"), original("masked_lm")
        self.assert_same(*(model.fill("a [MASK] c [MASK]") for model in models))
        np.testing.assert_allclose(*(model.embed(TEXTS) for model in models), atol=1e-5)

    def test_the_masked_loss_of_packed_documents(self):
        text = written("text.txt", "\n".join(toy_run.sentences(12, seed=0)))
        models = mlm.load(exported("masked_lm")), original("masked_lm")
        self.assert_same(*(model.evaluate(text, documents="line") for model in models))

    def test_a_text_tower_keeps_its_projection_and_temperature(self):
        loaded = original("bare").loaded
        heads = {
            "embed": HeadSpec(outputs=4, pooling="mean", output_bias=False, unit_length=True),
            "temperature": HeadSpec(kind="temperature", outputs=0),
        }
        weights = loaded.weights | {
            "heads.embed.output.embedding": np.random.default_rng(0).standard_normal((4, 16), np.float32),
            "heads.temperature.log_scale": np.log(np.float32([20])),
        }
        tower = Pretrained(dataclasses.replace(loaded, heads=heads, weights=weights))
        tower.export(out := toy_run.scratch(), format="onnx")
        self.assertEqual(mlm.load(out).embed(TEXTS).shape, (4, 4))
        self.assertAlmostEqual(json.loads((out / "export.json").read_text())["logit_scale"], 20, places=4)
        captions = toy_run.ROOT / "data/clip_text/valid.jsonl"  # Two captions and a label for each of 48.
        with self.assertLogs("mlm") as logs:
            tower.export(toy_run.scratch(), format="onnx", int8=True, data=captions)
        self.assertIn("of 48 vectors on your text", "\n".join(logs.output))

    def test_search_keeps_an_index_for_each_graph(self):
        corpus, models = (
            written("corpus.txt", "\n".join(TEXTS)),
            (mlm.load(exported("bare")), original("bare")),
        )
        indexes = [model.index(corpus) for model in models]
        self.assert_same(*(list(index.search(["a cow"])) for index in indexes))
        original("bare").export(out := toy_run.scratch(), format="onnx", int8=True)
        with self.assertRaisesRegex(UserError, "made by another model"):
            mlm.load(out).index(path=indexes[0].path)


class Int8Test(absltest.TestCase):
    def test_most_weights_are_bytes_and_a_tied_table_is_stored_once(self):
        with self.assertLogs("mlm") as logs:
            original("masked_lm").export(out := toy_run.scratch(), format="onnx", int8=True)
        self.assertRegex(
            "\n".join(logs.output), r"Held out, int8.* keeps (9[7-9]|100)\.\d% of [\d,]+ top guesses"
        )
        stored = [each for each in onnx.load(out / "model.onnx").graph.initializer if len(each.dims) == 2]
        large = [each for each in stored if min(each.dims) >= 16 and "hadamard" not in each.name]
        is_byte = [each.data_type == onnx.TensorProto.INT8 for each in large]
        self.assertGreaterEqual(np.average(is_byte, weights=[np.prod(each.dims) for each in large]), 0.5)
        self.assertLen([each for each in large if references.VOCABULARY in each.dims], 1)
        rounded, exact = (mlm.load(each).embed(TEXTS) for each in (out, exported("masked_lm")))
        self.assertBetween(np.abs(rounded - exact).max(), 1e-5, 0.05)

    def test_a_sensitive_layer_stays_in_float(self):
        with_an_outlier().export(out := toy_run.scratch(), format="onnx", int8=True)
        stored = {each.name for each in onnx.load(out / "model.onnx").graph.initializer}
        self.assertContainsSubset(
            {"encoder.blocks.0.ffn.down.kernel", "encoder.embeddings.tokens.embedding.int8"}, stored
        )
        loaded = mlm.load(out).loaded
        items = Framer(loaded.tokenizer, 48).frame_texts([[s] for s in toy_run.sentences(60, seed=1)])
        rows, reference = session.padded(items), copy.deepcopy(task_models.saved("tag")[1])
        with references.torch.no_grad():
            reference.bert.encoder.layer[0].output.dense.weight[:, 0] = 0
            exact = reference(**{name: references.torch.tensor(row) for name, row in rows.items()}).logits
        rounded = np.concatenate(loaded.session("tag")(items))
        self.assertGreater(
            np.mean(rounded.argmax(-1) == exact.numpy()[rows[session.MASK] > 0].argmax(-1)), 0.97
        )

    def test_agreement_is_measured_on_held_out_texts_of_the_users(self):
        data, out = (
            written("own.csv", "text\n" + "\n".join(["a cat", "no", "a dog", "so"])),
            toy_run.scratch(),
        )
        model = task_models.saved("single")[0]
        result = toy_run.command(
            "export", f"--model={model}", "--format=onnx", "--int8", f"--data={data}", f"--out={out}"
        )
        self.assertRegex(result.err, "100.0% of 2 labels on your text and .* of 500 labels on built-in text")
        self.assertEqual(json.loads((out / "export.json").read_text())["labels"], ["Sad", "Calm", "Glad"])

    def test_the_users_texts_are_read_as_the_model_remembers(self):
        table = written("two.csv", "text,english\n" + "\n".join(f"same,{text}" for text in "abcdef"))
        model = with_head("single", "classify", reading=(("column", "english"),))
        with mock.patch("mlm.inference.export.export_onnx") as export:
            model.export(toy_run.scratch(), format="onnx", int8=True, data=table)
        self.assertEqual(export.call_args.kwargs["inputs"], [(text,) for text in "abcdef"])

    def test_an_earlier_export_does_not_depend_on_neighbours(self):
        graph = copy_of("bare") / "model.onnx"
        quantize_dynamic(graph, graph, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        model, texts = mlm.load(graph.parent), ["a black cat", "no dog at all", "twelve mice"]
        np.testing.assert_array_equal(model.embed(texts), np.vstack([model.embed([text]) for text in texts]))


class RefusalTest(parameterized.TestCase):
    def assert_nothing_is_written(self, model, reason, **options):
        place = toy_run.scratch()
        with self.assertRaisesRegex(UserError, reason):
            model.export(place / "out", **{"format": "onnx"} | options)
        self.assertEmpty(list(place.iterdir()))

    @parameterized.parameters(
        ("generate", {}, "a token at a time.*--task=embed"),
        ("single", {"task": "tag"}, "no tag head"),
        ("single", {"format": "hf", "int8": True}, "--int8 needs --format=onnx"),
        ("single", {"format": "onxx"}, "did you mean onnx"),
        ("single", {"data": "texts.csv"}, "add --int8"),
        ("single", {"int8": True, "data": "absent.csv"}, "absent.csv"),
    )
    def test_what_cannot_be_expressed(self, kind, options, reason):
        self.assert_nothing_is_written(original(kind), reason, **options)

    def test_a_model_that_no_file_holds(self):
        with mock.patch.object(exporting, "MAX_BYTES", 1_000):
            self.assert_nothing_is_written(original("single"), "GB of weights")

    def test_a_graph_that_differs_from_jax(self):
        with mock.patch.dict(layers.ACTIVATION, gelu=layers.ACTIVATION["relu"]):
            self.assert_nothing_is_written(original("single"), "differs from JAX")

    def test_int8_that_changes_too_many_answers(self):
        with mock.patch.object(quantising, "MAX_FLOAT_SHARE", 0):
            self.assert_nothing_is_written(with_an_outlier(), "keeps only .* 97% is needed", int8=True)

    def test_weights_that_are_not_numbers(self):
        loaded = original("single").loaded
        weights = loaded.weights | {"heads.classify.bias": np.full(3, np.nan, np.float32)}
        self.assert_nothing_is_written(
            Pretrained(dataclasses.replace(loaded, weights=weights)), "not numbers"
        )

    def test_a_pair_column_that_is_not_there(self):
        data = written("pairs.csv", "text,other\na cat,a dog\n")
        self.assert_nothing_is_written(original("bare"), "absent", int8=True, data=data, pair_column="absent")

    def test_a_graph_without_its_directory(self):
        with self.assertRaisesRegex(UserError, "is a graph alone"):
            mlm.load(shutil.copy(exported("single") / "model.onnx", toy_run.scratch()))

    def test_an_export_can_only_be_run(self):
        out = exported("single")
        for opening in (load_model, find_architecture):
            with self.assertRaisesRegex(UserError, "is an ONNX export.*exported from"):
                opening(str(out))
        self.assert_nothing_is_written(mlm.load(out), "cannot be exported again")
        with self.assertRaisesRegex(UserError, "export the original model with --task=embed"):
            mlm.load(out).embed(TEXTS)
        with self.assertRaisesRegex(UserError, "precision=bfloat16 does not apply"):
            mlm.load(out, precision="bfloat16")

    @parameterized.parameters(
        ("model.onnx", lambda content: content[:-200], "cut short"),
        ("model.onnx", lambda _: b"", "holds no graph"),
        ("model.onnx", lambda content: content.replace(b"Softmax", b"Softmix"), "ONNX Runtime cannot run"),
        ("export.json", lambda _: b"[]", "is damaged"),
        ("export.json", lambda content: content.replace(b'version": 1', b'version": 2'), "upgrade mlm"),
    )
    def test_a_damaged_file(self, name, damage, reason):
        file = copy_of("single") / name
        file.write_bytes(damage(file.read_bytes()))
        with self.assertRaisesRegex(UserError, f"(?=.*{name}).*{reason}"):
            list(mlm.load(file.parent).predict(TEXTS))

    def test_no_other_file_is_read(self):
        graph = copy_of("single") / "model.onnx"
        onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights.bin")
        with self.assertRaisesRegex(UserError, "keeps weights in other files"):
            list(mlm.load(graph.parent).predict(TEXTS))
        graph.unlink()
        graph.symlink_to(exported("single") / "model.onnx")
        with self.assertRaisesRegex(UserError, "leads out of the export"):
            mlm.load(graph.parent)

    def test_a_missing_runtime_is_named(self):
        with (
            mock.patch.dict(sys.modules, onnxruntime=None),
            self.assertRaisesRegex(UserError, "pip install onnxruntime"),
        ):
            importlib.reload(mlm.hub.onnx)


class DocsTest(absltest.TestCase):
    def test_the_example_needs_only_the_runtime_and_tokenizers(self):
        (example,) = re.findall(
            r"```python\n(import json.*?)```", (toy_run.ROOT / "docs/how-to/onnx.md").read_text(), re.DOTALL
        )
        place = toy_run.scratch()
        shutil.copytree(exported("single"), place / "sst2-int8")
        without = "import sys; sys.modules.update(jax=None, mlm=None, onnx=None, torch=None)\n"
        printed = subprocess.check_output([sys.executable, "-c", without + example], cwd=place, text=True)
        labels, texts = zip(*(line.split(" ", 1) for line in printed.splitlines()), strict=True)
        self.assertEqual(list(labels), [each.label for each in original("single").predict(texts)])


if __name__ == "__main__":
    absltest.main()
