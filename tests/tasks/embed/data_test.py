from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.embed.data import read_related
from mlm.text.readers.examples import Reading
from tests.shared_data import shared
from tests.task_files import SAMPLES, FileTest, jsonl, tsv

Q, P, N, M = "Who won it?", "Ana won it.", "It rained all day.", "Bo stayed home."


def read(source, **settings):
    return [example[:4] for example in read_related(str(source), Reading(**settings))]


def nli(*labels):
    pairs = [(Q, N), (M, P), (Q, P), (Q, M)]
    return [
        {"premise": a, "hypothesis": b, "label": label} for (a, b), label in zip(pairs, labels, strict=True)
    ]


class RelatedTest(FileTest):
    @parameterized.parameters(
        ({"answer": P, "question": Q}, (), None),
        ({"title": Q, "abstract": P}, (), None),
        ({"negative": N, "positive": P, "anchor": Q}, (N,), None),
        ({"query": Q, "positive": P, "negative_1": N, "negative_2": M, "negative_3": None}, (N, M), None),
        ({"query": Q, "pos": [P], "neg": [N, M]}, (N, M), None),
        ({"query": Q, "positive_passages": [{"text": P}], "negative_passages": [{"text": N}]}, (N,), None),
        ({"sent0": Q, "sent1": P, "hard_neg": N}, (N,), None),
        ({"sentence2": P, "sentence1": Q, "score": 0.5}, (), 0.5),
        ({"query": Q, "passage": P, "relevance": 0}, (), 0.0),
        ({"question1": Q, "question2": P, "is_duplicate": False}, (), 0.0),
    )
    def test_columns_are_found(self, record, negatives, score):
        self.assertEqual(read(self.write("a.jsonl", jsonl(record))), [(Q, P, negatives, score)])

    @parameterized.parameters(
        (f"{Q}|{P}", (), None), (f"{Q}|{P}|{N}|{M}", (N, M), None), (f"2.5|{Q}|{P}", (), 2.5)
    )
    def test_without_a_header_the_order_tells(self, row, negatives, score):
        self.assertEqual(read(self.write("a.tsv", tsv(row))), [(Q, P, negatives, score)])

    def test_without_a_header_a_query_may_come_again(self):
        path = self.write("a.tsv", tsv(f"{Q}|{P}|{N}", f"{Q}|{N}|{M}"))
        self.assertEqual(read(path), [(Q, P, (N,), None), (Q, N, (M,), None)])

    def test_a_row_of_totals_is_no_pair(self):
        with self.assertRaisesRegex(UserError, "line 3: this row looks like a total"):
            read(self.write("a.tsv", tsv("query|positive", f"{Q}|{P}", "Total|30 rows")))

    def test_nli_gives_entailments_with_contradictions_from_anywhere_in_the_file(self):
        named = self.write("a.jsonl", jsonl(*nli("contradiction", "entailment", "entailment", "neutral")))
        numbered = self.write("b.jsonl", jsonl(*nli(2, 0, 0, 1)))
        expected = [(M, P, (), None), (Q, P, (N,), None)]
        with self.says("of 4 NLI pairs, the 2 entailments"):
            self.assertEqual(read(named), expected)
        self.assertEqual(read(numbered, labels="entailment,neutral,contradiction"), expected)
        with self.assertRaisesRegex(UserError, "line 1: the label '2' .*data.labels="):
            read(numbered)

    def test_named_classes_in_parquet_stay_scores(self):
        path = self.write_parquet([{"text1": Q, "text2": P, "label": 1}], {"label": {"names": ["no", "yes"]}})
        self.assertEqual(read(path), [(Q, P, (), 1.0)])

    @parameterized.parameters((f"{Q}||1", "'text2' is empty"), (f"{Q}|{P}|same", "'label' is 'same'"))
    def test_a_faulty_pair_is_located(self, row, message):
        with self.assertRaisesRegex(UserError, f"line 2: {message}"):
            read(self.write("a.tsv", tsv("text1|text2|label", row)))

    def test_sts_has_its_published_count_and_scale(self):
        scores = [score for *_, score in read(shared("stsb/sts-dev.csv.gz"))]
        self.assertEqual((len(scores), min(scores), max(scores)), (1500, 0, 5))

    def test_the_sample_reads(self):
        self.assertEqual([len(negatives) for _, _, negatives, _ in read(SAMPLES / "embed")], [1] * 248)


if __name__ == "__main__":
    absltest.main()
