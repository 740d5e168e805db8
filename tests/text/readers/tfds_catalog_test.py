import contextlib
import importlib.machinery
import importlib.util
import io
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import tensorflow_datasets as tfds
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.readers.tfds import read_tfds
from tests.marks import slow
from tests.offline import NO_NETWORK
from tests.text import data_sets
from tests.text.store.prepare_test import ROOT

READ = (
    "import sys; from tests.text.store.prepare_test import *\n"
    "print(prepare(Corpus.find(sys.argv[1]), WordHasher()).report.documents, 'tensorflow' in sys.modules)"
)
HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None


class CatalogTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.create_tempdir().full_path)
        self.enter_context(data_sets.data_dir(self.folder / "data"))
        self.enter_context(data_sets.local_downloads(self.folder / "downloads"))

    def fields(self, source):
        return [record.fields for record in read_tfds(source)]

    def in_new_process(self, script, *arguments):
        command = [sys.executable, "-c", NO_NETWORK + script, *arguments]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout


class PreparingTest(CatalogTestCase):
    def test_glue_is_prepared_once_and_says_so_on_standard_error(self):
        with self.assertLogs("mlm") as logs, contextlib.redirect_stdout(io.StringIO()) as out:
            train = self.fields("tfds:glue/sst2")
            self.assertEqual(
                self.fields("tfds:glue/sst2@test"), [{"idx": 0, "label": None, "sentence": "no label here"}]
            )
        self.assertEqual(train[0], {"idx": 0, "label": "positive", "sentence": "a café worth the trip"})
        self.assertEqual((len(logs.output), out.getvalue()), (1, ""))
        self.assertRegex(logs.output[0], "not prepared in .*data .*downloading and preparing")

    @parameterized.parameters("squad", "squad/v2.0")
    def test_squad_has_its_answers_as_lists(self, name):
        answers = {row["id"]: row["answers"] for row in self.fields(f"tfds:{name}@validation")}
        self.assertEqual(answers["q1"], {"text": ["1963"], "answer_start": [data_sets.CONTEXT.index("1963")]})
        self.assertEqual(answers["q2"], {"text": [], "answer_start": []})

    @parameterized.parameters(
        ("c4", r"Apache Beam.*\n  pip install .*apache-beam.*\n  tfds build c4/en .*--data_dir="),
        ("wikipedia/20230601.en", r"pip install .*'tensorflow-datasets\[wikipedia\]'"),
        ("glu", "did you mean glue"),
        ("glue/sst3", "^cannot open tfds:glue/sst3: BuilderConfig sst3 not found"),
        ("glue/sst2:9.0.0", "cannot be loaded at version 9.0.0, only: 2.0.0"),
        ("glue/cola", "preparing it failed: .*CoLA/train.tsv"),
    )
    def test_what_cannot_be_prepared_here_gets_the_cause_or_the_command(self, name, message):
        with self.assertRaisesRegex(UserError, message):
            self.fields(f"tfds:{name}")

    @slow
    def test_tfds_takes_the_command_that_is_given_to_mean_that_one_config(self):
        with self.assertRaises(UserError) as raised:
            self.fields("tfds:c4")
        script = (
            "import simple_parsing; from tensorflow_datasets.scripts.cli import build\n"
            "build._download_and_prepare = lambda _, b: print(b.data_dir, b.info.file_format.value)\n"
            "simple_parsing.parse(build.Args).execute()"
        )
        out = self.in_new_process(script, *shlex.split(str(raised.exception).splitlines()[-1])[2:])
        self.assertRegex(out, f"^{self.folder}/data/c4/en/[\\d.]+ array_record\n$")

    @absltest.skipIf(HAS_TENSORFLOW, "TensorFlow is installed")
    def test_a_builder_that_needs_tensorflow_has_it_named(self):
        def needy(*_):
            return tfds.core.utils.lazy_imports_utils.tensorflow.io

        with (
            mock.patch.object(tfds.download.DownloadManager, "download_and_extract", needy),
            self.assertRaisesRegex(UserError, "run `pip install tensorflow-cpu`"),
        ):
            self.fields("tfds:squad")

    def test_a_missing_tfds_is_named(self):
        with (
            mock.patch.dict(sys.modules, tensorflow_datasets=None),
            self.assertRaisesRegex(UserError, "pip install tensorflow-datasets"),
        ):
            self.fields("tfds:squad")


class IsolationTest(CatalogTestCase):
    def test_a_prepared_data_set_is_read_without_the_network_and_leaves_tensorflow_unimported(self):
        self.fields("tfds:glue/sst2")
        if not HAS_TENSORFLOW:  # Libraries then find one, as they would on Colab.
            (self.folder / "tensorflow.py").write_text("")
            self.enter_context(mock.patch.dict(os.environ, PYTHONPATH=str(self.folder)))
        sources = f"tfds:glue/sst2,tfds:{self.folder}/data/glue/sst2/2.0.0@validation"
        self.assertEqual(self.in_new_process(READ, sources), "5 False\n")

    def test_tensorflow_is_kept_off_accelerators_before_a_builder_runs(self):
        tensorflow = mock.Mock(__spec__=importlib.machinery.ModuleSpec("tensorflow", None))
        with (
            mock.patch.dict(sys.modules, tensorflow=tensorflow),
            mock.patch.object(tfds, "builder_cls"),
            mock.patch.object(tfds, "builder", side_effect=RuntimeError("the builder ran")),
            self.assertRaisesRegex(UserError, "the builder ran"),
        ):
            self.fields("tfds:anything")
        tensorflow.config.set_visible_devices.assert_has_calls([mock.call([], "GPU"), mock.call([], "TPU")])

    @slow
    def test_training_on_a_data_set_uses_no_network_and_gives_the_weights_of_the_same_text_in_files(self):
        from tests import toy_run

        splits = {
            split: [{"text": line} for line in path.read_text().splitlines()]
            for split, path in zip(["train", "validation"], toy_run.texts(), strict=True)
        }
        data_sets.build(self.folder / "data", "toy", {"text": tfds.features.Text()}, splits, shards=3)
        flags = toy_run.flags({"data.train": "tfds:toy", "data.valid": "tfds:toy@validation"})
        out = self.in_new_process("import mlm.cli; mlm.cli.main()", *flags, f"--workdir={self.folder}/run")
        self.assertNotIn("network:", out)
        self.assertEqual(
            toy_run.weight_bytes(self.folder / "run"), toy_run.weight_bytes(toy_run.unbroken()[0])
        )


@slow
@absltest.skipUnless(HAS_TENSORFLOW, "only TensorFlow writes TFRecord data sets and nested sequences")
class TensorFlowTest(CatalogTestCase):
    def test_tfrecord_files_give_what_tensorflow_reads_from_them(self):
        features = {
            "text": tfds.features.Text(),
            "rows": tfds.features.Sequence(tfds.features.Sequence(tfds.features.Text())),
        }
        examples = [
            {"text": f"Café {n}", "rows": [["é"] * k for k in range(1, n % 4 + 1)]} for n in range(50)
        ]
        directory = data_sets.build(
            self.folder, "old", features, {"train": examples}, shards=3, file_format="tfrecord"
        )
        config = tfds.ReadConfig(interleave_cycle_length=1)
        theirs = tfds.builder_from_directory(directory).as_dataset("train[10:45]", read_config=config)
        ours = self.fields(f"tfds:{directory}@train[10:45]")
        self.assertEqual([row["text"] for row in ours], [row["text"].numpy().decode() for row in theirs])
        self.assertEqual(ours, examples[10:45])
        self.assertEqual(self.in_new_process(READ, f"tfds:{directory}"), "50 False\n")


if __name__ == "__main__":
    absltest.main()
