import dataclasses
import functools
import io
import json
import string
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
from absl.testing import absltest, parameterized

import mlm
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.inference import index_file
from mlm.inference.pretrained import Pretrained
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import ModelDef
from mlm.tasks.classify.predict import Choice, Rating
from mlm.tasks.embed.predict import Embedder
from mlm.text.tokenizers import load_tokenizer
from tests.toy_run import command, scratch

TEXTS = ["ferry", "bread\x1b[2J rises", "", "zebra", "ferry", "a quiz", "köln"]


@functools.cache
def model(seed=0):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    (folder := scratch()).joinpath("vocab.txt").write_text(
        "\n".join([*pieces, *(f"##{letter}" for letter in string.ascii_lowercase)])
    )
    sizes = dict.fromkeys(["width", "head_width", "ffn_width", "embedding_width"], 8)
    architecture = Architecture(vocab_size=64, layers=1, heads=1, max_length=32, **sizes)
    heads, random = {"embed": HeadSpec(outputs=0, pooling="mean", prefix="q ")}, np.random.default_rng(seed)
    shapes = ModelDef.of(architecture, heads).shapes
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return Pretrained(
        LoadedModel(architecture=architecture, heads=heads, weights=weights, tokenizer=load_tokenizer(folder))
    )


def reranker(labels, predict):
    heads = {"classify": HeadSpec(outputs=len(labels), labels=labels)}

    def predict_all(pairs, task):
        assert task in heads
        return [predict(*pair) for pair in pairs]

    return types.SimpleNamespace(loaded=types.SimpleNamespace(heads=heads), predict=predict_all)


class Case(parameterized.TestCase):
    def setUp(self):
        self.folder = Path(self.create_tempdir())
        self.corpus, self.path = self.folder / "corpus.txt", self.folder / "notes.index"
        self.write(TEXTS)

    def write(self, texts):
        self.corpus.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")


class IndexTest(Case):
    @parameterized.parameters(None, 4)
    def test_hits_are_the_documents_of_the_largest_cosines_over_all_blocks(self, size):
        self.write(
            texts := [f"{a}{b} {c}" for a in string.ascii_lowercase for b in "aeiouxy" for c in "bcdfgh"]
        )
        documents, queries = model().embed(texts, size=size), model().embed(TEXTS, size=size, query=True)
        cosines = queries @ documents.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (queries, documents)))
        index = model().index(self.corpus, size=size)
        self.assertLen(index, 1_092)
        for hits, row in zip(index.search(TEXTS, top=5), cosines, strict=True):
            np.testing.assert_allclose([hit.score for hit in hits], np.sort(row)[:-6:-1], atol=1e-5)
            for hit in hits:
                self.assertEqual(hit.text, texts[int(hit.id) - 1])
                self.assertAlmostEqual(hit.score, row[int(hit.id) - 1], delta=1e-5)

    def test_an_unchanged_corpus_is_embedded_once_and_then_not_even_needed(self):
        first = list(model().index(self.corpus, self.path).search(["ferry", "x"], top=99))
        with mock.patch.object(Embedder, "__call__", side_effect=AssertionError):
            model().index(self.corpus.rename(self.folder / "moved.txt"), self.path)
        (self.folder / "moved.txt").unlink()
        self.assertEqual(list(model().index(path=self.path).search(["ferry", "x"], top=99)), first)
        self.assertCountEqual([hit.text for hit in first[0]], TEXTS)

    def test_a_changed_corpus_model_or_size_is_indexed_again_or_refused(self):
        old = model().index(self.corpus, self.path)
        self.write(TEXTS[:3])
        for changed, owner, size in (("corpus", 0, None), ("size", 0, 4), ("model", 1, 4)):
            if changed != "corpus":
                with self.assertRaisesRegex(UserError, f"notes.index .*{changed}.*--data"):
                    model(owner).index(path=self.path, size=size)
            with self.assertLogs("mlm") as logs:
                self.assertLen(model(owner).index(self.corpus, self.path, size=size), 3)
            self.assertIn(f"again, for another {changed}.", logs.output[0])
        self.assertLen(next(old.search(["x", "y"])), len(TEXTS))

    def test_a_model_is_known_by_its_pooling_too(self):
        loaded = model().loaded
        other = dataclasses.replace(loaded, heads={"embed": HeadSpec(outputs=0, pooling="max", prefix="q ")})
        self.assertEqual(loaded.fingerprint, dataclasses.replace(loaded, origin={"a": 1}).fingerprint)
        self.assertNotEqual(loaded.fingerprint, other.fingerprint)

    def test_what_is_no_index_of_this_release_is_refused_and_left_alone(self):
        whole = model().index(self.corpus).path.read_bytes()
        with mock.patch.object(index_file, "FORMAT_VERSION", 3):
            later = model().index(self.corpus, self.path).path.read_bytes()
        for content, message in {
            later: "upgrade",
            later[:-9]: "damaged",
            whole.replace(b"zebra", b"cobra"): "damaged",
            b"mine": "no index",
            b"": "no index",
        }.items():
            self.path.write_bytes(content)
            with self.assertRaisesRegex(UserError, f"notes.index .*{message}"):
                model().index(self.corpus, self.path)
            self.assertEqual(self.path.read_bytes(), content)

    def test_an_index_without_checksums_opens(self):
        index = model().index(self.corpus)
        table = pyarrow.ipc.open_file(index.path).read_all()
        with pyarrow.ipc.new_file(self.path, table.schema) as writer:
            writer.write_table(table)
        self.assertEqual(list(model().index(path=self.path).search(["x"])), list(index.search(["x"])))

    def test_a_faulty_corpus_leaves_the_old_index(self):
        model().index(self.corpus, self.path)
        with self.assertRaisesRegex(UserError, "line 2"):
            model().index(self.create_tempfile("a.jsonl", '{"text": "a"}\n{"text"\n'), self.path)
        self.assertLen(model().index(path=self.path), len(TEXTS))
        self.assertCountEqual(self.folder.iterdir(), [self.corpus, self.path])

    @parameterized.parameters(
        (("score",), lambda query, text: Rating(len(query + text))),
        (("yes", "no"), lambda query, text: Choice("no", 0.0, {"yes": len(query + text), "no": 0.0})),
    )
    def test_a_reranker_orders_the_candidates_and_no_others(self, labels, predict):
        index = model().index(self.corpus)
        near, _ = index.search(["ab", "c"], top=4)
        hits, _ = index.search(["ab", "c"], top=2, reranker=reranker(labels, predict), candidates=4)
        longest = sorted(near, key=lambda hit: -len(hit.text))[:2]
        self.assertEqual(hits, [dataclasses.replace(hit, score=2 + len(hit.text)) for hit in longest])

    def test_a_bad_request_is_refused_at_once(self):
        index = model().index(self.corpus)
        for message, request in {
            "brackets": {"queries": "ferry"},
            "top=0": {"queries": [], "top": 0},
            "a reranker gives": {"queries": [], "reranker": reranker(("a", "b", "c"), None)},
        }.items():
            with self.assertRaisesRegex(UserError, message):
                index.search(**request)


class CommandsTest(Case):
    def command(self, verb, *flags, typed=""):
        stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed.encode())))
        with mock.patch.object(mlm, "load", return_value=model()), mock.patch("sys.stdin", stdin):
            return command(verb, "--model=toy", f"--data={self.corpus}", *flags)

    def test_embed_writes_a_row_for_each_line(self):
        self.assertEqual(self.command("embed", f"--out={self.folder}/a.npy", "--size=3", "--query").status, 0)
        expected = model().embed(TEXTS, query=True)[:, :3]
        np.testing.assert_allclose(np.load(self.folder / "a.npy"), expected, atol=1e-6, strict=True)

    def test_embed_replaces_only_vectors(self):
        flag = f"--out={(out := self.folder / 'a.npy')}"
        self.assertEqual([self.command("embed", flag).status for _ in range(2)], [0, 0])
        for mine in (np.ones((3, 2), np.int32), np.ones(3, np.float32)):
            np.save(out, mine)
            self.assertIn("a.npy exists and is no array of float32 vectors", self.command("embed", flag).err)
            np.testing.assert_array_equal(np.load(out), mine, strict=True)

    def test_queries_come_as_arguments_from_a_file_or_from_standard_input(self):
        file = self.create_tempfile("queries.csv", "text\r\nthe ferry\r\nzebra\r\n")
        for flags in (["the ferry", "zebra"], [f"--queries={file.full_path}"], []):
            result = self.command("search", "--json", "--top=1", *flags, typed="the ferry\nzebra\n")
            lines = [json.loads(line) for line in result.out.splitlines()]
            self.assertEqual(
                [(line["id"], line["query"]) for line in lines], [("1", "the ferry"), ("2", "zebra")]
            )
            best = [hits[0].text for hits in model().index(self.corpus).search(["the ferry", "zebra"])]
            self.assertEqual([line["hits"][0]["text"] for line in lines], best)

    def test_a_document_cannot_steer_the_terminal(self):
        self.assertIn(r"bread\x1b[2J rises", self.command("search", "bread", "x").out)

    @parameterized.parameters(
        (["embed", "--out=corpus.txt"], "ends in .npy"),
        (["embed", "--out={}/a.npy", "--size=9"], "size=9"),
        (["embed", "--out={}/a.npy", "--data=-"], "standard input holds no"),
        (["embed", "--out={}/a.npy", "--documents=file"], "does not apply"),
        (["search", "a", "--data="], "give the corpus"),
        (["search", "a", "--data=-"], "cannot come from standard input"),
        (["search", "a", "--data=", "--index={}/absent"], "cannot read .*absent"),
        (["search", "a", "--index={}"], "cannot read"),
        (["search", "--queries={}/absent.txt", "--index={}/new"], "absent.txt does not exist"),
        (["search", "a", "--index={}/new", "--reranker=toy"], "a reranker gives"),
    )
    def test_a_mistake_is_named_and_nothing_is_written(self, flags, message):
        result = self.command(*(flag.format(self.folder) for flag in flags))
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, message)
        self.assertEqual(list(self.folder.iterdir()), [self.corpus])


if __name__ == "__main__":
    absltest.main()
