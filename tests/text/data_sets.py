"""Real TFDS data sets, built from local files."""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import tensorflow_datasets as tfds

REVIEWS = {
    "train": [("a café worth the trip", 1), ("dull from start to end", 0), ("warm and funny", 1)],
    "dev": [("never gets going", 0), ("a small wonder", 1)],
}
CONTEXT = "The Zürich lake froze in 1963."


@contextlib.contextmanager
def data_dir(directory):
    with mock.patch.dict(os.environ, TFDS_DATA_DIR=str(directory)):
        yield


@contextlib.contextmanager
def local_downloads(directory: Path):
    """Hands the builders of `glue/sst2` and `squad` small files in the published formats, for downloads."""
    (directory / "SST-2").mkdir(parents=True, exist_ok=True)
    for split, rows in REVIEWS.items():
        lines = ["sentence\tlabel", *(f"{text}\t{label}" for text, label in rows)]
        (directory / "SST-2" / f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (directory / "SST-2" / "test.tsv").write_text("index\tsentence\n0\tno label here\n")
    questions = [
        {
            "id": "q1",
            "question": "When?",
            "answers": [{"text": "1963", "answer_start": 25}],
            "is_impossible": False,
        },
        {"id": "q2", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Lakes", "paragraphs": [{"context": CONTEXT, "qas": questions}]}
    (directory / "squad.json").write_text(json.dumps({"data": [article]}))

    def download(_, urls):
        return dict.fromkeys(urls, directory / "squad.json") if isinstance(urls, dict) else directory

    with mock.patch.object(tfds.download.DownloadManager, "download_and_extract", download):
        yield


def build(directory, name, features, splits, *, shards=1, file_format="array_record") -> Path:
    """Writes `splits`, each a list of examples, with TFDS itself. Returns the version's directory."""

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples):
            yield from enumerate(examples)

    Builder.name = name
    builder = Builder(data_dir=directory, file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    return Path(builder.data_dir)
