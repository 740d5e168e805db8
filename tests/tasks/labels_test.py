import numpy as np
from absl.testing import absltest, parameterized
from sklearn.preprocessing import MultiLabelBinarizer

from mlm.errors import UserError
from mlm.tasks.labels import Labels
from mlm.text.readers.examples import Labelled, Reading, Tagged
from tests.task_files import FileTest


def examples(labels):
    return [Labelled(("text",), label, f"line {line}") for line, label in enumerate(labels, 1)]


class LabelsTest(FileTest):
    @parameterized.parameters(
        (["b", "A", "b", "B"], "single", ["A", "b"]),
        (["é", "e\u0301", "no", "no", "ｎｏ"], "single", ["no", "é"]),
        (["10", "9.0", "-1"], "single", ["-1", "9", "10"]),
        (["Food, Drink", "Toys"], "single", ["Food, Drink", "Toys"]),
        ([str(index) for index in range(77)], "single", [str(index) for index in range(77)]),
        (["5.000", "3.800"], "number", ["score"]),
        (["5,0", "3,8", "2.5"], "number", ["score"]),
        (["12.5%", "40%"], "number", ["score"]),
        (["1", "1.5", "2"] * 9, "number", ["score"]),
        (["2.1", "2.10", "2.2"], "single", ["2.1", "2.10", "2.2"]),
        (["07", "7", "7.0"], "single", ["07", "7"]),
        (["01.1", "01.2", "10.5"], "single", ["01.1", "01.2", "10.5"]),
        (["FOOD#QUALITY", "FOOD#PRICES"], "single", ["FOOD#PRICES", "FOOD#QUALITY"]),
        (["A#X|B#X", "A#X"], "multiple", ["A#X", "B#X"]),
        (["C#", "F#", "C"], "single", ["C", "C#", "F#"]),
        (["a#b", "b"], "multiple", ["a", "b"]),
        ([("0.7", "0.3"), ("0", "1")], "single", ["0", "1"]),
        ([{"b": 0.7, "a": 0.6}, {"a": 1}], "multiple", ["a", "b"]),
        ([("b", "a"), ()], "multiple", ["a", "b"]),
        (["a; b", "a", ""], "multiple", ["a", "b"]),
        ([("0", "1", "1"), ("1", "0", "0")], "multiple", ["0", "1", "2"]),
    )
    def test_kind_and_names_are_found_and_said(self, labels, kind, names):
        with self.says(f"label_kind={kind}"):
            self.assertEqual(Labels.found_in(examples(labels), Reading()), Labels(kind, tuple(names)))

    @parameterized.parameters(
        (["8,20", "3"], "line 1: '8,20' could be a number or two classes"),
        (["a#b", "b#c"], "could be one class or several"),
        (["1.1", "1.10", "2"], "could be a class or an amount"),
        ([("3", "0", "2"), ("1", "4", "0")], "could be classes or counts"),
        ([("70", "30"), ("5", "95")], "could be classes or counts"),
        (["a,b", "a,c"], "could be one class or several"),
        ([str(7 * index) for index in range(30)], "could be a class or an amount"),
        (["a", "b", ""], "line 3: the label is missing"),
        (["a", "-", "b"], "line 2: the label is missing"),
        *(
            (["a", "b", gap], "line 3: the label is missing")
            for gap in ("N/A", "#N/A", "NaN", "null", "#REF!")
        ),
        (["a|b", "a", "n/a"], "line 3: the label is missing"),
        (["1.1", "1.2"] * 5, "could be a class or an amount"),
        (["a", "b"] * 10 + ["20"], "line 21: the label '20' looks like a slip"),
        (["good", "bad", "bad."], "line 3: the label 'bad.' looks like a slip"),
        (["-1", "-1"], "hidden labels"),
        (["0.5", "1.5", "n/a"], "line 3: the label 'n/a' is not a number"),
        (["0.5", "1e99"], "line 2: .* not a number"),
    )
    def test_doubtful_labels_are_refused(self, labels, message):
        with self.assertRaisesRegex(UserError, message):
            Labels.found_in(examples(labels), Reading()).encode(examples(labels), Reading())

    def test_a_listed_class_is_never_missing(self):
        found, reading = examples(["EU", "NA"]), Reading(labels="NA,EU")
        self.assertEqual(Labels.found_in(found, reading).encode(found, reading).tolist(), [1, 0])

    @parameterized.parameters(([("0.75", "0.25"), ("0", "1")],), ([{"b": 0.25, "a": 0.75}, "b"],))
    def test_soft_labels_keep_their_probabilities(self, labels):
        encoded = Labels("single", ("a", "b")).encode(examples(labels), Reading())
        np.testing.assert_array_equal(encoded, np.array([[0.75, 0.25], [0, 1]], np.float32), strict=True)

    def test_numbers_follow_the_remembered_order_and_never_an_arbitrary_one(self):
        def encode(names, **remembered):
            return Labels("single", names).encode(examples("01"), Reading(remembered=remembered)).tolist()

        self.assertEqual(encode(("NEG", "POS"), labels="pos,neg"), [1, 0])
        self.assertEqual(encode(("fraud", "legal"), labels=""), [1, 0])
        for names, remembered in ((("cat", "dog"), {"labels": ""}), (("neutral", "entailment"), {})):
            with self.assertRaisesRegex(UserError, "data.labels="):
                encode(names, **remembered)

    def test_settings_give_the_kind_and_the_order(self):
        self.assertEqual(Labels.found_in(examples("12"), Reading(label_kind="number")).kind, "number")
        self.assertEqual(Labels.found_in(examples("01"), Reading(labels="z, a")).names, ("z", "a"))

    @parameterized.parameters(
        ("POSITIVE NEGATIVE", "negative positive", "", [1, 0]),
        ("NEGATIVE POSITIVE", "1 0", "", [1, 0]),
        ("NEGATIVE POSITIVE", "True False", "", [1, 0]),
        ("contradiction entailment neutral", "0 1 2", "entailment,neutral,contradiction", [1, 2, 0]),
        ("LABEL_0 LABEL_1", "bad good", "good,bad", [1, 0]),
        ("LABEL_0 LABEL_1", "1.0 0", "", [1, 0]),
        ("0 1", "good bad", "bad,good", [1, 0]),
        ("1 2 3", "0 1 2", "1,2,3", [0, 1, 2]),
        ("a A", "A a", "", [1, 0]),
    )
    def test_a_files_labels_are_matched_to_a_models(self, names, labels, given, expected):
        encoded = Labels("single", tuple(names.split())).encode(
            examples(labels.split()), Reading(labels=given)
        )
        np.testing.assert_array_equal(encoded, np.array(expected, np.int32), strict=True)

    def test_a_run_that_measures_again_and_again_says_so_once(self):
        labels = Labels("single", ("bad", "good"))
        with self.assertLogs("mlm") as said:
            for _ in range(2):
                labels.encode(examples(["0", "1"]), Reading())
        self.assertLen(said.output, 1)

    def test_matching_by_position_is_said(self):
        with self.says("'0' as 'NEGATIVE', '1' as 'POSITIVE'"):
            Labels("single", ("NEGATIVE", "POSITIVE")).encode(examples("10"), Reading())

    @parameterized.parameters(
        ("a b", "a b c", 3),
        ("a b", "0 2 1", 2),
        ("a b", "0 -1", 2),
        ("a b c", "01 02", 1),
        ("1 2 3", "1 2 0", 3),
        ("a b", "a b 1", 3),
    )
    def test_an_unseen_label_is_located(self, names, labels, line):
        with self.assertRaisesRegex(UserError, f"line {line}: the label .* is not one of"):
            Labels("single", tuple(names.split())).encode(examples(labels.split()), Reading())

    def test_several_labels_agree_with_scikit_learn_in_every_spelling(self):
        flags = np.random.default_rng(0).random((40, 5)) < 0.3
        sets = [tuple(np.array(list("abcde"))[row].tolist()) for row in flags]
        expected = MultiLabelBinarizer().fit_transform(sets).astype(np.float32)
        vectors = [tuple(str(int(flag)) for flag in row) for row in flags]
        for spelled in map(examples, (sets, ["|".join(row) for row in sets], vectors)):
            encoded = Labels.found_in(spelled, Reading()).encode(spelled, Reading())
            np.testing.assert_array_equal(encoded, expected, strict=True)

    def test_tags_get_both_prefixes_and_are_matched_by_name(self):
        tagged = [Tagged("a b c", [], ["B-PER", "O", "B-LOC"], "line 7")]
        self.assertEqual(Labels.of_tags(tagged, Reading()).names, ("O", "B-LOC", "I-LOC", "B-PER", "I-PER"))
        (encoded,) = Labels("single", ("B-loc", "B-per", "O")).encode_tags(tagged, Reading())
        self.assertEqual(encoded.tolist(), [1, 2, 0])
        with self.assertRaisesRegex(UserError, "line 9: the label 'B-LOC'"):
            Labels("single", ("O", "B-PER")).encode_tags([tagged[0]._replace(lines=[7, 8, 9])], Reading())

    def test_spellings_of_a_type_are_one_type(self):
        tagged = [Tagged("", [], ["B-PER", "B-per", "B-ＰＥＲ", "B-PER"])]
        (encoded,) = (labels := Labels.of_tags(tagged, Reading())).encode_tags(tagged, Reading())
        self.assertEqual((labels.names, encoded.tolist()), (("O", "B-PER", "I-PER"), [1] * 4))

    @parameterized.parameters(
        "U-X B-X I-X L-X O", "X-S X-B X-M X-E O", "B_X B_X I_X I_X O", "I-X I-X I-X I-X O", "X1 X1 X1 X1 O"
    )
    def test_entities_are_spelled_in_the_models_own_scheme(self, spelled):
        kind, names = "X1" if "X1" in spelled else "X", tuple(sorted(set(spelled.split())))
        tagged = [Tagged("", [], [f"B-{kind}", f"B-{kind}", f"I-{kind}", f"I-{kind}", "O"])]
        (encoded,) = Labels("single", names).encode_tags(tagged, Reading())
        self.assertEqual([names[index] for index in encoded], spelled.split())


if __name__ == "__main__":
    absltest.main()
