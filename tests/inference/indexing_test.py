"""Passages, keywords, filters, and indexes that follow their corpus."""

import dataclasses
import json
import math
import random
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.prefixes import with_known_prefixes
from mlm.inference import indexing
from mlm.inference.pretrained import Pretrained
from mlm.tasks.embed import passages
from mlm.tasks.embed.keywords import Keywords
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.embed.vectors import normalised
from tests.inference.search_test import Case, model
from tests.toy_run import command

RECORDS = [
    {"id": "a", "text": "the ferry sails", "Year": 2020, "tags": ["sea", "boat"]},
    {"id": "b", "text": "ferries are late", "Year": "2021.0", "tags": []},
    {"id": "c", "text": "bread rises", "Year": 2021, "tags": ["food"]},
]


def words(count, seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=rng.randint(1, 5))) for _ in range(count))


def counting():
    return mock.patch.object(Embedder, "documents", autospec=True, side_effect=Embedder.documents)


def embedded(spy):
    return [text for call in spy.call_args_list for text in call.args[1]]


def as_e5():
    loaded = model().loaded
    bare = dataclasses.replace(loaded, heads={"embed": dataclasses.replace(loaded.heads["embed"], prefix="")})
    return Pretrained(bare), Pretrained(with_known_prefixes(bare, "intfloat/e5-small-v2"))


class PassagesTest(Case):
    @parameterized.parameters(1, 2, 7, 30)
    def test_they_fit_overlap_and_leave_nothing_out(self, room):
        texts = ["", " ", "a" * 90, *(words(count, count) for count in range(1, 60, 7))]
        with mock.patch.object(passages, "_CHARACTERS_AT_ONCE", 50):
            offsets = passages.token_offsets(model().tokenizer, texts)
        for text, own in zip(texts, offsets, strict=True):
            spans = passages.passage_spans(own, len(text), room)
            self.assertEqual((spans[0, 0], spans[-1, 1]), (0, len(text)))
            self.assertTrue((spans[1:, 0] <= spans[:-1, 1] - (room > 3)).all())
            self.assertLessEqual(max(len(text[a:b].replace(" ", "")) for a, b in spans), room)

    def test_a_document_comes_once_with_the_score_of_its_best_passage(self):
        self.write(texts := [words(40, seed) for seed in range(5)])
        index, query = model().index(self.corpus), normalised(model().embed(["abc de"], query=True))[0]
        (hits,) = index.search(["abc de"])
        self.assertCountEqual([hit.text for hit in hits], texts)
        for hit in hits:
            (spans,), _ = model().embedder.documents([hit.text], passages=True, size=None)
            scores = normalised(model().embed([hit.text[a:b] for a, b in spans])) @ query
            self.assertGreater(len(spans), 3)
            self.assertAlmostEqual(hit.score, scores.max(), delta=1e-5)
            self.assertEqual(hit.passage, hit.text[slice(*spans[scores.argmax()])])

    @parameterized.parameters("bm25", "hybrid")
    def test_the_end_of_a_long_file_is_found(self, method):
        (self.folder / "in/deep").mkdir(parents=True)
        for number in range(8):
            (self.folder / f"in/{number}.txt").write_text(words(10 * number + 1, 0))
        (self.folder / "in/deep/b.md").write_bytes(f"\ufeff{words(300, 1)}\r\n\r\nzebra".encode())
        index = model().index(self.folder / "in", documents="file", method=method)
        hit = next(index.search(["Zebras"]))[0]
        self.assertEqual((hit.id, hit.fields, hit.passage[-5:]), ("deep/b.md", {"folder": ["deep"]}, "zebra"))
        self.assertEqual(hit.text, f"{words(300, 1)}\n\nzebra")


class UpdatingTest(Case):
    def hits(self, index):
        return [(hit.id, round(hit.score, 4), hit.passage) for hit in next(index.search(["ab"], top=99))]

    def test_only_what_changed_is_embedded(self):
        self.write(texts := [words(20, seed) for seed in range(9)])
        model().index(self.corpus, self.path)
        self.write(["new", *texts[:2:-1], texts[0] + " more", "new"])
        with counting() as spy:
            updated = model().index(self.corpus, self.path)
        self.assertEqual(embedded(spy), ["new", texts[0] + " more"])
        self.assertEqual(self.hits(updated), self.hits(model().index(self.corpus, self.folder / "fresh")))

    @parameterized.parameters(0, 3, 100)
    @mock.patch.object(indexing, "CHUNK", 2)
    def test_an_interrupted_indexing_goes_on_even_from_a_torn_block(self, torn):
        self.write(texts := [words(20, seed) for seed in range(9)])
        real, journal = Embedder.documents, self.folder / ".notes.index.resume"

        def stopping_at(text):
            def documents(embedder, some, **options):
                if text in some:
                    raise KeyboardInterrupt
                return real(embedder, some, **options)

            return mock.patch.object(Embedder, "documents", documents)

        for stop in (texts[4], texts[6]):
            with stopping_at(stop), self.assertRaises(KeyboardInterrupt):
                model().index(self.corpus, self.path)
            journal.write_bytes(journal.read_bytes()[: -torn or None])
        model().index(self.corpus, self.path, method="bm25")
        with counting() as spy:
            resumed = model().index(self.corpus, self.path)
        self.assertEqual(embedded(spy), texts[4 if torn else 6 :])
        self.assertCountEqual(self.folder.iterdir(), [self.corpus, self.path])
        self.assertEqual(self.hits(resumed), self.hits(model().index(self.corpus, self.folder / "fresh")))

    def test_prefixes_stay_with_the_index(self):
        made = self.hits(model().index(self.corpus, self.path, prefix="x ", document_prefix="y "))
        self.assertNotEqual(made, self.hits(model().index(self.corpus)))
        for data in (None, self.corpus):
            self.assertEqual(self.hits(model().index(data, self.path)), made)
        with self.assertRaisesRegex(UserError, "not made with --document_prefix=z"):
            model().index(path=self.path, document_prefix="z")

    def test_format_1_opens_and_keeps_to_the_prefixes_that_it_was_made_without(self):
        (bare, e5), texts = as_e5(), ["ferry", words(40, 0), "bread"]
        notes = {"format_version": 1, "model": bare.loaded.fingerprint, "corpus": "0", "size": None}
        text, vector = pyarrow.large_string(), pyarrow.list_(pyarrow.float32())
        schema = pyarrow.schema(
            {"id": text, "text": text, "vector": vector}, {"mlm.index": json.dumps(notes)}
        )
        with pyarrow.ipc.new_file(self.path, schema) as writer:
            writer.write_batch(
                pyarrow.record_batch([[*"123"], texts, [*normalised(bare.embed(texts))]], schema)
            )
        self.write(texts)
        with self.assertLogs("mlm", "WARNING"):
            old = e5.index(path=self.path)
        self.assertEqual(self.hits(old), self.hits(bare.index(self.corpus, passages=False)))
        self.assertEqual([hit.id for hit in next(old.search(["bread"], method="bm25"))], ["3"])
        self.assertEqual(self.hits(e5.index(self.corpus, self.path)), self.hits(bare.index(self.corpus)))

    def test_a_family_that_needs_prefixes_gets_them_unless_they_are_turned_off(self):
        bare, e5 = as_e5()
        np.testing.assert_array_equal(e5.embed(["a"]), bare.embed(["passage: a"]))
        np.testing.assert_array_equal(e5.embed(["a"], query=True), bare.embed(["query: a"]))
        np.testing.assert_array_equal(e5.embed(["a"], prefix=""), bare.embed(["a"]))
        for name in ("phase5-small", "intfloat/multilingual-e5-large-instruct"):
            self.assertIs(with_known_prefixes(bare.loaded, name), bare.loaded)


class KeywordsTest(Case):
    def records(self):
        (file := self.folder / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in RECORDS))
        return file

    def test_scores_are_those_of_lucene_s_formula(self):
        texts = [f"x{n % 3} x{n % 5} x{n % 7} " * (1 + n % 2) + "y" for n in range(30)]
        counts, mean = [Counter(text.split()) for text in texts], np.mean([len(x.split()) for x in texts])

        def score(own, term):
            having = sum(term in each for each in counts)
            saturation = own[term] / (own[term] + 1.5 * (0.25 + 0.75 * own.total() / mean))
            return math.log(1 + (30 - having + 0.5) / (having + 0.5)) * saturation

        expected = [score(own, "x2") + score(own, "x6") for own in counts]
        np.testing.assert_allclose(Keywords.of(texts).scores("The X2, x6 and zebra"), expected, rtol=1e-5)

    @parameterized.parameters("東京", "किताब", "Straße")
    def test_a_word_of_any_script_is_found(self, word):
        keywords = Keywords.of(["", "京都へ行く", "कितना अच्छा", "東京へ行く। यह किताब है, STRASSE"])
        self.assertEqual(keywords.best([word], 1)[0].rows.tolist(), [3])

    def test_bm25_needs_no_model_and_lists_only_documents_that_match(self):
        result = command("search", "--method=bm25", f"--data={self.records()}", "--json", "ferry", "the", "")
        found = [[hit["id"] for hit in json.loads(line)["hits"]] for line in result.out.splitlines()]
        self.assertEqual(found, [["a", "b"], [], []])
        self.assertIn(
            "No document matches", command("search", "--method=bm25", f"--data={self.corpus}", "x").out
        )
        self.assertIn("needs a --model", command("search", f"--data={self.corpus}", "x").err)

    def test_vectors_are_added_when_asked_for_and_never_dropped(self):
        with counting() as spy, self.assertRaisesRegex(UserError, "without vectors"):
            model().index(self.corpus, self.path, method="bm25").search(["x"], method="hybrid")
        self.assertEmpty(embedded(spy))
        model().index(self.corpus, self.path)
        self.write(["other"])
        result = command("search", "--method=bm25", f"--data={self.corpus}", f"--index={self.path}", "x")
        self.assertIn("add its --model", result.err)

    @parameterized.parameters(
        ({"year": 2021}, "bc"),
        ({"Year": ["2020", 2021], "tags": "SEA"}, "a"),
        ({"id": {"a", "c"}}, "ac"),
        ({"Year": 1999}, ""),
    )
    def test_a_filter_applies_before_the_cut(self, where, expected):
        index = model().index(self.records())
        for method in ("dense", "bm25", "hybrid"):
            (hits,) = index.search(["ferry bread"], top=len(expected) or 1, method=method, where=where)
            self.assertCountEqual([hit.id for hit in hits], expected)
            for hit in hits:
                self.assertIn({"id": hit.id, "text": hit.text} | hit.fields, RECORDS)

    def test_a_filter_on_no_column_is_refused(self):
        flags = "search", "--method=bm25", f"--data={self.records()}", "x"
        self.assertRegex(command(*flags, "--where=yaer=1").err, "'yaer'.*'Year'")
        self.assertIn("must be COLUMN=VALUE", command(*flags, "--where=Year>=1").err)

    @parameterized.parameters("dense", "bm25", "hybrid")
    def test_eval_measures_what_search_finds(self, method):
        texts, queries = [words(30, seed) for seed in range(20)], [words(30, seed)[-20:] for seed in range(9)]
        (self.folder / "qrels").mkdir()
        for name, some, mark in (("corpus", texts, "d"), ("queries", queries, "q")):
            lines = (json.dumps({"_id": f"{mark}{n}", "text": text}) + "\n" for n, text in enumerate(some))
            (self.folder / f"{name}.jsonl").write_text("".join(lines))
        judged = "".join(f"q{n}\td{n}\t1\n" for n in range(9))
        (self.folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
        found = model().index(self.folder, method=method).search(queries)
        gains = [
            1 / math.log2(2 + at)
            for n, hits in enumerate(found)
            for at, x in enumerate(hits)
            if x.id == f"d{n}"
        ]
        measured = model().evaluate(self.folder, method=method, passages=True)
        self.assertAlmostEqual(measured["ndcg_at_10"], sum(gains) / 9)


if __name__ == "__main__":
    absltest.main()
