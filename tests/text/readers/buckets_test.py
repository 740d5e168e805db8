import gzip
import json
import os
import shutil
from unittest import mock

import pyarrow.parquet
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.corpus import Corpus
from mlm.text.mixture import split_sources
from mlm.text.store.prepare import prepare
from tests import buckets
from tests.text.corpus_test import LINES, TEXTS, reviews
from tests.text.store.prepare_test import WordHasher


class BucketTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = self.enter_context(buckets.fake()) / "b"
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=self.create_tempdir().full_path))
        files = {
            "text/de.txt.gz": gzip.compress(LINES.encode()),
            "text/en/a.csv": reviews().encode(),
            "text/en/deep/b.jsonl": "\n".join(map(json.dumps, TEXTS)).encode(),
            "text/en-x.txt": b"words",
            "text/.git/x.txt": b"hidden",
            "text/README.md": b"about",
            "text/void.txt": b"",
            "wiki_00": b"words",
            "book.pdf": b"%PDF",
        }
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)
        pyarrow.parquet.write_table(
            pyarrow.table({"n": range(3), "body": TEXTS}), self.folder / "text/p.parquet", 2
        )

    def replying(self, **facts):
        info = buckets._Objects.info
        return mock.patch.object(buckets._Objects, "info", lambda *given, **_: info(*given) | facts)

    @parameterized.parameters(
        "{}/text",
        "{}/text/",
        "{}",
        "{}/text/**",
        "{}/text/*",
        "{}/text/*/",
        "{}/text/**/*.jsonl",
        "{}/text/*.md",
        "{}/wiki_00",
        "{}/wiki_0[0-3]",
        "{0}/text/p.parquet, {0}/text/en,{0}/text/en/a.csv",
    )
    def test_a_url_gives_what_the_same_path_gives_on_disk(self, source):
        remote, local = Corpus.find(source.format("gs://b")), Corpus.find(source.format(self.folder))
        expected = [f"gs://b/{file.relative_to(self.folder)}" for file in local.files]
        self.assertEqual(list(map(str, remote.files)), expected)
        self.assertEqual(list(remote.documents()), list(local.documents()))

    def test_the_store_and_the_sources_are_those_of_a_copy_on_disk(self):
        remote, local = Corpus.find("gs://b/text"), Corpus.find(str(self.folder / "text"))
        self.assertEqual(prepare(remote, WordHasher()).fingerprint, prepare(local, WordHasher()).fingerprint)
        self.assertEqual(list(split_sources(remote)), ["de", "en", "en-x", "p"])
        (shared,) = remote.shared_with(Corpus.find("gs://b/text/en-x.txt"))
        self.assertEqual(str(shared), "gs://b/text/en-x.txt")

    def test_reusing_a_store_downloads_nothing_and_a_changed_object_is_noticed(self):
        corpus = Corpus.find("gs://b/text")
        with mock.patch.object(buckets._Objects, "_open", side_effect=AssertionError):
            before = corpus.fingerprint
        store = prepare(corpus, WordHasher())
        with mock.patch.object(buckets._Objects, "_open", side_effect=AssertionError):
            self.assertEqual(prepare(corpus, WordHasher()).directory, store.directory)
        (self.folder / "text/en-x.txt").write_text("Words")
        os.utime(self.folder / "text/en-x.txt", (1, 1))
        self.assertNotEqual(corpus.fingerprint, before)

    @parameterized.parameters("crc32c", "ETag", "etag")
    def test_an_object_with_a_checksum_is_known_by_it_and_not_by_name_or_date(self, key):
        shutil.copyfile(self.folder / "wiki_00", self.folder / "copy")
        fingerprints = []
        for name, checksum in [("wiki_00", "AAAA"), ("copy", "AAAA"), ("copy", "BBBB")]:
            with self.replying(**{key: checksum}):
                fingerprints.append(Corpus.find(f"gs://b/{name}").fingerprint)
        self.assertEqual(fingerprints[0], fingerprints[1])
        self.assertNotEqual(fingerprints[1], fingerprints[2])

    @parameterized.parameters(
        ("gs://b/missing.txt", "^gs://b/missing.txt does not exist"),
        ("gs://b/*.csv", "^no file matches gs://b/\\*.csv"),
        ("gs://b/text/void.txt", "^gs://b/text/void.txt is empty"),
        ("gs://b/book.pdf", "convert it first"),
        ("gs://b/cut.txt.gz", "^gs://b/cut.txt.gz is damaged, cut short"),
        ("gs://b/cut.parquet", "^gs://b/cut.parquet is damaged, cut short"),
        ("gs://", "names no bucket"),
        ("https://example.invalid/a.txt", "download it first"),
    )
    def test_what_cannot_be_read_is_named(self, source, message):
        for name, whole in [("cut.txt.gz", "de.txt.gz"), ("cut.parquet", "p.parquet")]:
            (self.folder / name).write_bytes((self.folder / "text" / whole).read_bytes()[:-9])
        with self.assertRaisesRegex(UserError, message):
            list(Corpus.find(source).documents())

    @parameterized.product(method=["info", "_open"], error=[OSError, RuntimeError])
    def test_a_refusal_is_passed_on_and_not_taken_for_a_missing_or_damaged_file(self, method, error):
        with (
            mock.patch.object(buckets._Objects, method, side_effect=error("Forbidden: no access")),
            self.assertRaisesRegex(UserError, "^cannot read gs://b/wiki_00: Forbidden"),
        ):
            Corpus.find("gs://b/wiki_00")


if __name__ == "__main__":
    absltest.main()
