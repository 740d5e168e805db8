import gzip
import shutil

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.embed.data import read_related
from mlm.tasks.embed.retrieval import is_collection, read_collection, read_documents
from mlm.tasks.fingerprint import fingerprint
from mlm.text.readers.examples import Collection, Reading
from tests import buckets
from tests.shared_data import shared
from tests.task_files import FileTest, jsonl, tsv

DOCUMENTS = [("d1", "Tea Hot."), ("7", "Cold.")]


class RetrievalTest(FileTest):
    def setUp(self):
        super().setUp()
        corpus = jsonl(
            {"_id": "d1", "title": "Tea", "text": "Hot."}, {"_id": 7, "title": "", "text": "Cold."}
        )
        self.write("beir/corpus.jsonl.gz", gzip.compress(corpus.encode()))
        self.write("beir/queries.jsonl", jsonl({"_id": "a", "text": "tea?"}, {"_id": "b", "text": "ice?"}))
        self.write("beir/qrels/train.tsv", tsv("query-id|corpus-id|score", "a|d1|2", "a|7|0"))
        self.dev = self.write("beir/qrels/dev.tsv", tsv("score|query-id|corpus-id", "1|b|7"))
        self.beir = str(self.folder / "beir")

    def test_a_split_is_chosen_by_name_or_by_its_file(self):
        self.assertEqual(
            read_collection(self.beir, "train"),
            Collection(DOCUMENTS, [("a", "tea?")], {"a": {"d1": 2, "7": 0}}),
        )
        self.assertEqual(read_collection(self.dev, "train").relevance, {"b": {"7": 1}})
        with self.assertRaisesRegex(UserError, "no qrels/test.tsv; name one of 'dev', 'train'"):
            read_collection(self.beir, "test")

    def test_other_sources_are_not_collections(self):
        for source in (str(self.folder), f"{self.beir}/queries.jsonl", "-", "tfds:squad", "a.csv," * 100):
            self.assertFalse(is_collection(source), source)

    def test_a_folder_in_a_bucket_reads_the_same(self):
        with buckets.fake() as root:
            shutil.copytree(self.beir, root / "bucket/beir")
            self.assertEqual(read_collection("gs://bucket/beir", "dev"), read_collection(self.beir, "dev"))
            before = fingerprint("gs://bucket/beir", Reading())
            (root / "bucket/beir/qrels/dev.tsv").write_text("changed")
            self.assertNotEqual(fingerprint("gs://bucket/beir", Reading()), before)

    def test_judgements_make_training_pairs(self):
        self.assertEqual(
            [pair[:3] for pair in read_related(self.beir, Reading())], [("tea?", "Tea Hot.", ("Cold.",))]
        )

    @parameterized.parameters(
        ("c|7|1", "no query has the id 'c'"),
        ("b|7", "expected 3 cells"),
        ("b|7|2", "another score"),
        ("b|d1|high", "a score in digits"),
    )
    def test_a_faulty_judgement_is_located(self, row, message):
        with self.assertRaisesRegex(UserError, f"dev.tsv, line 3: .*{message}"):
            read_collection(
                self.write("beir/qrels/dev.tsv", tsv("query-id|corpus-id|score", "b|7|1", row)), ""
            )

    def test_documents_keep_their_ids_or_are_numbered(self):
        for source, expected in (
            (self.beir, DOCUMENTS),
            (self.write("a.txt", "one\n\nthree\n"), [("1", "one"), ("2", ""), ("3", "three")]),
            (self.write("a.csv", "Doc ID,abstract\nx9,On tea\n"), [("x9", "On tea")]),
        ):
            self.assertEqual(list(read_documents(source, Reading())), expected)

    def test_a_fingerprint_follows_content_and_settings_but_not_names(self):
        before = fingerprint(self.beir, Reading())
        self.assertEqual(
            fingerprint(str(shutil.copytree(self.beir, self.folder / "copy")), Reading()), before
        )
        self.assertNotEqual(fingerprint(self.beir, Reading(column="title")), before)
        self.write("beir/qrels/dev.tsv", tsv("b|7|2"))
        self.assertNotEqual(fingerprint(self.beir, Reading()), before)

    def test_scifact_has_its_published_counts(self):
        found = read_collection(str(shared("retrieval")), "test")
        self.assertEqual(
            (len(found.documents), len(found.queries), sum(map(len, found.relevance.values()))),
            (5183, 300, 339),
        )


if __name__ == "__main__":
    absltest.main()
