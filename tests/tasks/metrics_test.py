"""Each figure beside its reference scorer, on seeded random inputs."""

import math
import warnings

import numpy as np
import scipy.stats
from absl.testing import absltest, parameterized

from mlm.tasks.answer.metrics import answering
from mlm.tasks.classify.metrics import classification, correlation, multi_label
from mlm.tasks.embed.metrics import ranking
from mlm.tasks.tag.metrics import entity_f1
from mlm.tasks.tag.schemes import entities
from tests.marks import needs_module, slow

TRIALS = 20


def trials():
    return map(np.random.default_rng, range(TRIALS))


class Case(parameterized.TestCase):
    def assert_metrics(self, metrics, expected):
        """A figure that the reference finds undefined must be absent."""
        expected = {name: value for name, value in expected.items() if not math.isnan(value)}
        self.assertDictAlmostEqual(metrics, expected, delta=1e-6)
        self.assertTrue(all(type(value) is float for value in metrics.values()))


class LabelsTest(Case):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        for undefined_figure in (UserWarning, scipy.stats.ConstantInputWarning):
            warnings.simplefilter("ignore", undefined_figure)

    def by_class(self, gold, predicted, names):
        scores = needs_module("sklearn.metrics").precision_recall_fscore_support(
            gold, predicted, labels=range(len(names)), zero_division=np.nan
        )
        return {"macro_f1": np.nanmean(scores[2])} | {
            f"{figure}/{name}": value
            for figure, values in zip(("precision", "recall", "f1"), scores[:3], strict=True)
            for name, value in zip(names, values, strict=True)
        }

    def test_classes_are_scored_as_scikit_learn_does(self):
        sklearn = needs_module("sklearn.metrics")
        for random in trials():
            names = "abcde"[: random.integers(2, 6)]
            gold, predicted = random.integers(len(names), size=(2, random.integers(1, 20)))
            average = "binary" if len(names) == 2 else "macro"
            expected = {
                "accuracy": sklearn.accuracy_score(gold, predicted),
                "f1": sklearn.f1_score(gold, predicted, average=average, zero_division=np.nan),
                "matthews": sklearn.matthews_corrcoef(gold, predicted) if len(set(gold)) > 1 else np.nan,
            }
            self.assert_metrics(
                classification(gold, predicted, names),
                expected | self.by_class(gold, predicted, names),
            )

    def test_several_labels_are_scored_as_scikit_learn_does(self):
        sklearn = needs_module("sklearn.metrics")
        for random in trials():
            gold, predicted = random.random((2, random.integers(3, 12), 4)) < 0.3
            micro = sklearn.precision_recall_fscore_support(
                gold, predicted, average="micro", zero_division=np.nan
            )
            expected = dict(zip(("precision", "recall", "f1"), micro[:3], strict=True))
            expected["accuracy"] = sklearn.accuracy_score(gold, predicted)
            self.assert_metrics(
                multi_label(gold, predicted, "abcd"),
                expected | self.by_class(gold, predicted, "abcd"),
            )

    def test_correlations_are_scipys_with_ties_too(self):
        for random in trials():
            gold, predicted = random.integers(3, size=(2, random.integers(2, 12))) / 3
            expected = {
                "pearson": scipy.stats.pearsonr(gold, predicted).statistic,
                "spearman": scipy.stats.spearmanr(gold, predicted).statistic,
            }
            self.assert_metrics(correlation(gold, predicted), expected)

    @parameterized.parameters(
        ("1", "0"),
        ("2", "1"),
        ("POSITIVE", "NEGATIVE"),
        ("acceptable", "unacceptable"),
        ("equivalent", "not_equivalent"),
    )
    def test_the_positive_class_is_known_by_its_name_in_either_order(self, positive, negative):
        gold, predicted = np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])
        self.assertEqual(classification(gold, predicted, [positive, negative])["f1"], 0.8)
        self.assertEqual(classification(1 - gold, 1 - predicted, [negative, positive])["f1"], 0.8)

    def test_always_giving_one_answer_has_no_correlation(self):
        self.assertEqual(classification([0, 1, 1], [1, 1, 1], "ab")["matthews"], 0)
        self.assertEmpty(correlation([1, 2], [0.1, 0.1]))
        self.assertEmpty(correlation([1, 2], [0.1, np.nan]))

    def test_nothing_gives_no_figures(self):
        for score in (correlation, entity_f1, answering):
            self.assertEmpty(score([], []))
        self.assertEmpty(classification([], [], "ab") | multi_label([], [], "ab"))
        self.assertEmpty(ranking({}, {}))


class TagsTest(Case):
    @parameterized.parameters("BI", "BIES")
    def test_entities_are_counted_as_seqeval_does_in_broken_sequences_too(self, marks):
        seqeval = needs_module("seqeval.metrics.sequence_labeling")
        tags = ["O", "O", *(f"{mark}-{kind}" for mark in marks for kind in ("PER", "WORK-OF-ART"))]
        for random in trials():
            lengths = random.integers(1, 12, size=8)
            gold, predicted = ([random.choice(tags, size).tolist() for size in lengths] for _ in range(2))
            report = seqeval.classification_report(gold, predicted, output_dict=True, zero_division=0)
            expected = {
                name.removesuffix("-score") + ("" if kind == "micro avg" else f"/{kind}"): report[kind][name]
                for kind in ("micro avg", "PER", "WORK-OF-ART")
                for name in ("precision", "recall", "f1-score")
            }
            self.assert_metrics(entity_f1(map(entities, gold), map(entities, predicted)), expected)
            spans = [(kind, first, last + 1) for kind, first, last in seqeval.get_entities(gold[0])]
            self.assertEqual(entities(gold[0]), spans)


class AnswersTest(Case):
    @slow
    def test_answers_are_scored_as_torchmetrics_does(self):
        squad = needs_module("torchmetrics.functional.text").squad
        words = ["The", "an", "theory", "U.S.", "us", "a-b", ",", "“the”", "Éa", "\u00a0"]
        for random in trials():
            texts = (" ".join(random.choice(words, size)) for size in random.integers(4, size=99))
            gold = [[f"{next(texts)} us" for _ in range(index % 3)] for index in range(12)]
            predicted = [next(texts) for _ in gold]
            groups = {
                "": range(12),
                "/answerable": {*range(12)} - {0, 3, 6, 9},
                "/unanswerable": (0, 3, 6, 9),
            }
            expected = {
                name + suffix: value.item() / 100
                for suffix, group in groups.items()
                for name, value in squad(
                    [{"id": index, "prediction_text": predicted[index]} for index in group],
                    [{"id": index, "answers": {"text": gold[index] or [""]}} for index in group],
                ).items()
            }
            self.assert_metrics(answering(gold, predicted), expected)

    def test_chinese_and_japanese_are_scored_as_squad_scores_their_spaced_characters(self):
        squad = needs_module("torchmetrics.functional.text").squad
        tokens, random = [*"长江大桥のカー々", " 1968 ", " km "], np.random.default_rng(0)
        for _ in range(20):
            gold, said = (random.choice(tokens, random.integers(1, 5)) for _ in range(2))
            expected = squad(
                {"id": 0, "prediction_text": " ".join(said)}, {"id": 0, "answers": {"text": [" ".join(gold)]}}
            )
            found = answering([[f"「{''.join(gold)}」。"]], ["・".join(said)], ["桥在1968年建成。"])
            self.assert_metrics(found, {name: value.item() / 100 for name, value in expected.items()})

    def test_the_passage_decides_so_english_keeps_its_official_score(self):
        gold, said = [["大元通制"], ["1968"]], ["大元", "1968年"]
        self.assertEqual(answering(gold, said, ["In 1968 they read the code named 大元通制."] * 2)["f1"], 0)
        self.assertAlmostEqual(answering(gold, said, ["他们在1968年读了大元通制。"] * 2)["f1"], 2 / 3)

    def test_an_answer_without_words_counts_only_where_there_is_no_other(self):
        self.assertEqual(answering([["the", "ferry"], ["."]], ["", ""])["exact_match"], 0.5)


class RankingTest(Case):
    def test_rankings_are_scored_as_trec_eval_does(self):
        trec = needs_module("pytrec_eval")
        names = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}
        for random in trials():
            rankings = {query: list(map(str, random.permutation(130)[:120])) for query in "abcde"}
            relevance = {
                query: {str(each): int(random.integers(4)) for each in random.integers(130, size=count)}
                for query, count in zip("bcdef", (1, 3, 20, 60, 2), strict=True)
            }

            def mean(measure, depth, rankings=rankings, relevance=relevance):
                run = {
                    query: {document: float(-rank) for rank, document in enumerate(ranked[:depth])}
                    for query, ranked in rankings.items()
                }
                scores = trec.RelevanceEvaluator(relevance, {measure}).evaluate(run)
                return np.mean([score[measure] for score in scores.values()])

            expected = {ours: mean(theirs, 120) for ours, theirs in names.items()}
            self.assert_metrics(
                ranking(rankings, relevance), expected | {"mrr_at_10": mean("recip_rank", 10)}
            )


if __name__ == "__main__":
    absltest.main()
