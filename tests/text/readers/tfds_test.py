import functools
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from absl.testing import absltest, parameterized
from tensorboardX.record_writer import RecordWriter

from mlm.errors import UserError
from mlm.files import cache_root
from mlm.text.corpus import Corpus
from mlm.text.mixture import split_sources
from mlm.text.readers.tfds import find_shards, read_array_record, read_tfds, tfds_fingerprint
from mlm.text.store.prepare import prepare
from tests import buckets
from tests.text import data_sets
from tests.text.store.prepare_test import WordHasher, documents_of

TEXTS = [f"Page {number} tells of a café." for number in range(600)]


@functools.cache
def data_dir():
    """The real builders of Wikipedia and C4 need Beam, so only their features are borrowed."""
    from tensorflow_datasets.text import c4, wikipedia

    cache_root().mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(dir=cache_root()))
    for name, builder, splits in [
        ("pages", wikipedia.Wikipedia, {"train": TEXTS, "validation": ["Held out.", "This too."]}),
        ("crawl", c4.C4, {"de": ["Ein Satz."], "de-validation": ["Noch einer."], "sw": ["Habari yako."]}),
    ]:
        features = dict(builder(data_dir=directory).info.features.items())
        filler = dict.fromkeys(features, "Some words")
        examples = {split: [filler | {"text": text} for text in texts] for split, texts in splits.items()}
        data_sets.build(directory, name, features, examples, shards=2 if name == "pages" else 1)
    return directory


def as_tfrecord(directory):
    """Writes the same records again with tensorboardX, whose event files have this framing."""
    for split in ("train", "validation"):
        for shard in find_shards(f"tfds:{directory}@{split}"):
            writer = RecordWriter(str(shard.path).replace(".array_record", ".tfrecord"))
            for record in read_array_record(shard.path, 0, shard.stop):
                writer.write(record)
            writer.close()
    info = directory / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    return directory


def texts_of(source):
    return [record.fields["text"] for record in read_tfds(source)]


class DataSetTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(data_sets.data_dir(data_dir()))
        self.folder = Path(self.create_tempdir().full_path)

    def copy(self, file_format="array_record"):
        directory = shutil.copytree(data_dir() / "pages/1.0.0", self.folder / "me@home/copy")
        return as_tfrecord(directory) if file_format == "tfrecord" else directory


class ReadingTest(DataSetTestCase):
    @parameterized.parameters("train", "validation", "train[:1%]", "train[290:310]", "train[-2:]+validation")
    def test_a_split_has_the_records_that_tfds_gives_in_either_format(self, split):
        theirs = tfds.builder_from_directory(data_dir() / "pages/1.0.0").as_data_source(split)
        for data_set in ("pages", "pages:1.*.*", self.copy("tfrecord")):
            self.assertEqual(texts_of(f"tfds:{data_set}@{split}"), [row["text"].decode() for row in theirs])

    def test_train_is_the_default_and_records_are_numbered_across_shards(self):
        records = list(read_tfds("tfds:pages"))
        self.assertEqual(records[-1].fields, {"text": TEXTS[-1], "title": "Some words"})
        self.assertEqual(records[-1].place, "tfds:pages, record 600")

    def test_features_come_as_plain_values(self):
        tags = tfds.features.ClassLabel(names=["O", "B-LOC"])
        features = {
            "words": tfds.features.Sequence({"text": tfds.features.Text(), "tag": tags}),
            "pair": tfds.features.Translation(["de", "en"]),
            "note": tfds.features.Tensor(shape=(), dtype=np.str_, optional=True),
            "score": np.float32,
            "image": tfds.features.Image(),
        }
        plain = {"words": {"text": ["in", "Zürich"], "tag": ["O", "B-LOC"]}, "note": None, "score": 2.5}
        plain["pair"] = {"de": "ja", "en": "yes"}
        example = plain | {"image": io.BytesIO(b"never decoded")}
        directory = data_sets.build(self.folder, "mixed", features, {"train": [example]})
        (record,) = read_tfds(f"tfds:{directory}")
        self.assertEqual(json.loads(json.dumps(record.fields)), plain)

    def test_text_that_is_not_utf8_is_located(self):
        splits = {"train": [{"text": b"fine"}, {"text": b"caf\xe9"}]}
        directory = data_sets.build(self.folder, "latin", {"text": tfds.features.Text()}, splits)
        with self.assertRaisesRegex(UserError, "latin/1.0.0, record 2: its text is not UTF-8"):
            texts_of(f"tfds:{directory}")

    @parameterized.product(
        file_format=["array_record", "tfrecord"],
        damage=[
            lambda data: data[: len(data) // 3],
            lambda data: data[:200] + b"oops" + data[204:],
            lambda data: b"\xff" * 100 + data[100:],
            lambda data: b"",
        ],
    )
    def test_a_damaged_file_is_named(self, file_format, damage):
        (path,) = self.copy(file_format).glob(f"*train.{file_format}-00001*")
        path.write_bytes(damage(path.read_bytes()))
        with self.assertRaisesRegex(UserError, f"{path.name} is damaged, cut short"):
            texts_of(f"tfds:{path.parent}")

    @parameterized.parameters("array_record", "tfrecord")
    def test_a_missing_file_is_named(self, file_format):
        (path,) = self.copy(file_format).glob(f"*train.{file_format}-00001*")
        path.unlink()
        with self.assertRaisesRegex(UserError, f"cannot read .*{path.name}: No such file"):
            texts_of(f"tfds:{path.parent}")

    @parameterized.parameters(
        ("tfds:pages@dev", r"no records in dev. It has train \(600\), validation \(2\)"),
        ("tfds:pages@train[5:5]", "no records"),
        ("tfds:pages@train[:101%]", "no records"),
        ("tfds:pages@train[", "no records"),
        ("tfds:crawl", "no records in train. It has de"),
        ("tfds:/", "holds no dataset_info.json"),
        ("tfds:", "does not name a data set"),
        ("tfds:pages@", "does not name a data set"),
        ("tfds:community:pages", "does not name a data set"),
    )
    def test_a_wrong_name_gets_the_right_form(self, source, message):
        with self.assertRaisesRegex(UserError, message):
            texts_of(source)

    def test_a_fingerprint_follows_the_records_and_not_the_name(self):
        copy, before = self.copy(), tfds_fingerprint("tfds:pages")
        self.assertEqual(tfds_fingerprint(f"tfds:{copy}@train[:100%]"), before)
        first, second = sorted(copy.glob("*train*"))
        shutil.copyfile(first, second)
        others = [f"tfds:{copy}", "tfds:pages@train[:5]", "tfds:pages@train[1:6]", "tfds:pages@validation"]
        self.assertLen({before, *map(tfds_fingerprint, others)}, 5)

    @parameterized.parameters("array_record", "tfrecord")
    def test_a_data_set_in_a_bucket_is_found_by_directory_or_by_name(self, file_format):
        with buckets.fake() as root, data_sets.data_dir("gs://b/sets"):
            shutil.copytree(self.copy(file_format), root / "b/sets/pages/1.0.0")
            for source in ("tfds:gs://b/sets/pages/1.0.0", "tfds:pages"):
                store = prepare(Corpus.find(source), WordHasher())
                self.assertEqual(documents_of(store), list(map(WordHasher().ids, TEXTS)))


class CorpusTest(DataSetTestCase):
    def test_data_sets_and_files_share_a_list_and_the_column_is_said_once(self):
        (self.folder / "a.txt").write_text("From a file.")
        with self.assertLogs("mlm") as logs:
            corpus = Corpus.find(
                f"tfds:pages@train[298:302], {self.folder}/a.txt,tfds:crawl@de,tfds:crawl@de"
            )
            self.assertEqual(list(corpus.documents()), [*TEXTS[298:302], "From a file.", "Ein Satz."])
        self.assertLen([line for line in logs.output if "the text is in column 'text'" in line], 1)

    def test_another_column_can_be_named_and_a_wrong_one_lists_those_present(self):
        self.assertEqual(list(Corpus.find("tfds:crawl@de", column="URL").documents()), ["Some words"])
        with self.assertRaisesRegex(UserError, "tfds:pages has no column 'body'. It has 'text', 'title'"):
            Corpus.find("tfds:pages", column="body")

    def test_each_data_set_or_language_is_a_source_with_one_name_for_training_and_measuring(self):
        (self.folder / "fr.txt").write_text("Une phrase.")
        train = Corpus.find(f"tfds:pages@train[:90%],tfds:crawl@de,tfds:crawl@sw,{self.folder}/fr.txt")
        valid = Corpus.find("tfds:pages@validation,tfds:crawl@de-validation")
        self.assertEqual(list(split_sources(train)), ["crawl@de", "crawl@sw", "fr", "pages"])
        self.assertEqual(list(split_sources(valid)), ["crawl@de", "pages"])
        self.assertEqual(list(split_sources(train)["pages"].documents()), TEXTS[:540])

    def test_only_slices_that_overlap_share_text(self):
        train = Corpus.find("tfds:pages@train[:90%]")
        self.assertEmpty(train.shared_with(Corpus.find("tfds:pages@train[90%:]")))
        self.assertEqual(train.shared_with(Corpus.find("tfds:pages@train[89%:]")), {train.files[-1]})


if __name__ == "__main__":
    absltest.main()
