import csv
import io
from unittest import mock

import pyarrow.parquet
from absl.testing import absltest, parameterized
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm.errors import UserError
from mlm.tasks.classify.data import read_labelled, read_rewrites
from mlm.tasks.labels import Labels
from mlm.text.readers import parquet
from mlm.text.readers.examples import Reading
from tests.shared_data import shared
from tests.task_files import SAMPLES, FileTest, jsonl, tsv

A, B = 'He said "go now.', "She left, at last."
MNLI = (
    "index|promptID|pairID|genre|sentence1_binary_parse|sentence2_binary_parse|sentence1_parse|"
    "sentence2_parse|sentence1|sentence2|label1|label2|gold_label"
)


def read(source, *, labelled=True, pair=None, **settings):
    examples = read_labelled(str(source), Reading(**settings), labelled=labelled, pair=pair)
    return [(*example.texts, example.label) for example in examples]


class LayoutTest(FileTest):
    @parameterized.named_parameters(
        ("cola", [f"gj04|1||{A}", f"cj99|0|*|{B}"], [(A, "1"), (B, "0")]),
        ("sst2", ["sentence|label", f"{A}|1"], [(A, "1")]),
        ("mrpc", ["\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String", f"1|7|8|{A}|{B}"], [(A, B, "1")]),
        (
            "stsb",
            [
                "index|genre|filename|year|old_index|source1|source2|sentence1|sentence2|score",
                f"0|main-captions|MSRvid|2012test|0001|none|none|{A}|{B}|3.800",
            ],
            [(A, B, "3.800")],
        ),
        ("qqp", ["id|qid1|qid2|question1|question2|is_duplicate", f"5|1|2|{A}|{B}|0"], [(A, B, "0")]),
        (
            "mnli",
            [MNLI, f"0|3|3n|slate|( a b )|( c d )|(S a)|(S c)|{A}|{B}|neutral|neutral|entailment"],
            [(A, B, "entailment")],
        ),
        ("qnli", ["index|question|sentence|label", f"0|{A}|{B}|entailment"], [(A, B, "entailment")]),
        ("rte_and_wnli", ["index|sentence1|sentence2|label", f"0|{A}|{B}|1"], [(A, B, "1")]),
        (
            "headerless",
            ["so good|pos", "so bad|neg", "fine|pos"],
            [("so good", "pos"), ("so bad", "neg"), ("fine", "pos")],
        ),
        ("label_first", [f"spam|{A}", f"ham|{B}"], [(A, "spam"), (B, "ham")]),
        ("unusual_names", ["Claim|Evidence|Verdict", f"{A}|{B}|true"], [(A, B, "true")]),
        (
            "flags",
            ["id|comment|rude|spam", f"a|{A}|1|1", f"b|{B}|0|0"],
            [(A, {"rude": 1, "spam": 1}), (B, {"rude": 0, "spam": 0})],
        ),
        ("index", ["|review|y", f"0|{A}|a", f"1|{B}|b", f"2|{B}|a"], [(A, "a"), (B, "b"), (B, "a")]),
    )
    def test_columns_are_found_with_and_without_labels(self, rows, expected):
        path = self.write("a.tsv", tsv(*rows))
        self.assertEqual(read(path), expected)
        self.assertEqual(read(path, labelled=False), [(*example[:-1], None) for example in expected])

    @parameterized.parameters(
        ("a.jsonl", jsonl({"idx": 0, "sentence": B, "label": 1})),
        ("a.json", f'[\n {{"text": "{B}",\n  "label": 1}}\n]'),
        ("a.json", f'{{\n "text": "{B}",\n "label": 1\n}}\n'),
        ("a.csv", f"Reviews\r\n\r\nTEXT;Label\r\n{B};1\r\n"),
        ("a.txt", f"{B}\t1\n"),
        ("train", f'text,label\n"{B}",1\n'),
    )
    def test_formats_agree(self, name, content):
        self.assertEqual(read(self.write(name, content)), [(B, "1")])

    def test_parquet_gives_the_names_of_its_classes(self):
        path = self.write_parquet([{"text": A, "label": 1}], {"label": {"names": ["neg", "pos"]}})
        self.assertEqual(read(path), [(A, "pos")])
        self.assertEqual(read(path, labels="bad,good"), [(A, "1")])

    def test_the_choice_is_said_once_for_many_files(self):
        for name in "ab":
            self.write(f"{name}.csv", "review,label\nGood enough,1\n")
        with self.assertLogs("mlm") as logs:
            self.assertLen(read(self.folder), 2)
        self.assertEqual(
            logs.output, ["INFO:mlm:a.csv: reading 'review' as data.column, 'label' as data.label_column."]
        )

    def test_settings_overrule_names(self):
        path = self.write("a.tsv", tsv("premise|hypothesis|label|mine", f"{A}|{B}|0|x"))
        self.assertEqual(read(path, column="Hypothesis", label_column="mine"), [(B, "x")])
        self.assertEqual(read(path, column="hypothesis", pair_column="premise"), [(B, A, "0")])

    def test_pairs_without_an_agreed_label_are_counted_out(self):
        rows = [{"premise": A, "hypothesis": B, "label": label} for label in (0, -1, "-")]
        path = self.write("a.jsonl", jsonl(*rows))
        with self.says("WARNING.*pairs left out.*: 2; .*line 2"):
            self.assertEqual(read(path), [(A, B, "0")])
        self.assertLen(read(path, labelled=False), 3)
        self.assertLen(read(path, labels="-1,-,0"), 3)
        self.assertEqual(read(self.write("a.tsv", tsv("text|label", f"{A}|-1"))), [(A, "-1")])

    def test_empty_texts_are_kept_and_counted(self):
        with self.says("WARNING.*empty text: 1; .*line 3"):
            self.assertLen(read(self.write("a.tsv", tsv("text1|text2|score", f"{A}|{B}|1", "Alone||1"))), 2)

    def test_the_columns_of_the_first_file_are_remembered_for_the_next(self):
        reading = Reading(column="Post", pair_column="answer")
        first = self.write("a.tsv", tsv("post|answer|verdict", f"{A}|{B}|x"))
        list(read_labelled(first, reading, labelled=True))
        remembered = reading.remembered
        other = self.write("b.tsv", tsv("label|verdict|answer|text|POST", f"y|x|{B}|other words|{A}"))
        self.assertEqual(read(other, pair=True, remembered=remembered), [(A, B, "x")])
        self.assertEqual(
            read(other, pair=True, column="text", remembered=remembered), [("other words", B, "x")]
        )
        usual = self.write("c.tsv", tsv("text2|text1|label", f"{B}|{A}|x"))
        self.assertEqual(read(usual, pair=True, remembered=remembered), [(A, B, "x")])

    @parameterized.parameters(
        ("a.txt", "__label__a so good\n\nso bad __label__b __label__c\n"),
        ("a.tsv", "__label__a\tso good\n__label__b __label__c\tso bad\n"),
        ("a.csv", "label,text\n__label__a,so good\n__label__b __label__c,so bad\n"),
    )
    def test_fasttext_labels_are_read_and_never_taken_for_text(self, name, content):
        path = self.write(name, content)
        self.assertEqual(read(path), [("so good", "a"), ("so bad", ("b", "c"))])
        texts = ["so good", "", "so bad"] if name == "a.txt" else ["so good", "so bad"]
        self.assertEqual(read(path, labelled=False), [(text, None) for text in texts])

    @parameterized.parameters(
        ("a.txt", "__label__a __label__b so good\nso bad\n"),
        ("a.jsonl", jsonl({"text": A, "labels": ["a", "b"]}, {"text": B, "labels": None})),
    )
    def test_an_absent_label_is_not_the_empty_set_of_classes(self, name, content):
        examples = list(read_labelled(self.write(name, content), Reading(), labelled=True))
        with self.assertRaisesRegex(UserError, "line 2: the label is missing"):
            Labels.found_in(examples, Reading())

    @parameterized.parameters(
        (f"question,answer\n{A},yes\n", "yes"),
        (f"0, {A}\n1, So it goes.\n", "0"),
        (f"__label__0 , {A}\n__label__1 , So it goes.\n", "0"),
        (f"text,y,__index_level_0__\n{A},x,7\n", "x"),
        (f"text,labels\n{A},[ True False]\n", ("True", "False")),
    )
    def test_layouts_with_one_reading_need_no_flag(self, content, label):
        self.assertEqual(read(self.write("a.csv", content))[0], (A, label))

    def test_a_name_may_hold_commas(self):
        question = "All in all, how was your stay?"
        path = self.write("a.csv", f'"{question}",Again\n' + f"{A},yes\n" * 3)
        self.assertEqual(read(path, column=question), [(A, "yes")] * 3)

    def test_remembered_numbers_apply_only_to_files_of_that_width(self):
        reading = Reading(column="2", label_column="1")
        list(read_labelled(self.write("a.tsv", tsv(f"0|{A}|{B}")), reading, labelled=True))
        remembered = reading.remembered
        self.assertEqual(read(self.write("b.tsv", tsv(f"1|{B}|{A}")), remembered=remembered), [(B, "1")])
        self.assertEqual(read(self.write("c.tsv", tsv(f"{B}|1")), remembered=remembered), [(B, "1")])

    def test_a_comma_is_decimal_between_semicolons(self):
        path = self.write("a.csv", "text;score\nso good;3,125\nso bad;1\n")
        self.assertEqual(read(path), [("so good", "3.125"), ("so bad", "1")])
        self.assertEqual(read(path, label_kind="multiple")[0], ("so good", "3,125"))
        path = self.write("a.csv", "text;label\nso good;1,2\nso bad;3\n")
        with self.assertRaisesRegex(UserError, "'1,2' could be a number or two classes"):
            Labels.found_in(list(read_labelled(path, Reading(), labelled=True)), Reading())

    def test_parquet_columns_that_are_not_needed_are_not_read(self):
        path = self.folder / "a.parquet"
        columns = {"at": pyarrow.array([1], pyarrow.timestamp("ns")), "review": [A], "label": [1]}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
        self.assertEqual(read(path), [(A, "1")])
        unused = pyarrow.parquet.read_metadata(path).row_group(0).column(0)
        with path.open("r+b") as file:
            file.seek(unused.dictionary_page_offset)
            file.write(b"\xff" * unused.total_compressed_size)
        self.assertEqual(read(path, column="review"), [(A, "1")])

    def test_columns_of_numbers_are_not_read_in_search_of_the_text(self):
        path = self.write_parquet([{f"v{n}": 0.5 for n in range(50)} | {"review": A, "label": 1}])
        with mock.patch.object(parquet, "open_parquet", wraps=parquet.open_parquet) as opened:
            self.assertEqual(read(path), [(A, "1")])
        self.assertLen(opened.mock_calls, 3)  # The footer, the text and the label.

    def test_plain_lines_give_an_example_each(self):
        path = self.write("a.txt", "one\ttwo\n\nthree\tfour")
        self.assertEqual(
            read(path, labelled=False, pair=True),
            [("one", "two", None), ("", "", None), ("three", "four", None)],
        )
        with self.assertRaisesRegex(UserError, "has tabs.*data.column=1"):
            read(path, labelled=False)
        self.assertEqual(read(path, labelled=False, column="2"), [("two", None), ("four", None)])

    @parameterized.parameters(
        (["text|label", "a|1", "b"], {}, "line 3: expected 2 cells"),
        (["text|label", "a|1", "b|0|c"], {}, "line 3: expected 2 cells"),
        (["text|colour|size", "a b|red|big"], {}, "'colour', 'size'.*--config.data.label_column="),
        (["text|class|sentiment", "a b|x|y"], {}, "'class', 'sentiment' could each"),
        (["a|b|c|label", "a b|c d|e f|1"], {}, "--config.data.column="),
        (["text|label", "a b|1"], {"pair": True}, "--config.data.pair_column="),
        (["text1|text2|label", "a b|c d|1"], {"pair": False}, "are a pair"),
        (["text|label", "a b|1"], {"label_column": "lable"}, "no column 'lable'.*'text', 'label'"),
        (["text|label", "a b|1"], {"column": "text", "label_column": "text"}, "cannot be both"),
        (["text|x|y", "a b|1|2"], {"label_column": "x,y"}, "line 2: 'y' is '2'"),
        (["review|note|label", f"{A}|{B}|1"], {}, "'review', 'note' could each.*data.pair_column="),
        (["text|link", *(f"a b|x{n}" for n in range(30))], {}, "no column is clearly the label"),
        *(
            (["text|score", "a b|1.5", *footer], {}, "line 3: this row looks like a total")
            for footer in (
                ["Total|1.5"],
                ["Total (30 rows)|45"],
                ["|45"],
                ["Total|30 rows"],
                ["Sum|9", "SD|2"],
            )
        ),
        (["text|spam|confidence", "a b|1|0.9", "c d|0|0.7"], {}, "no column is clearly the label"),
        (["text|label"], {}, "holds no examples"),
    )
    def test_mistakes_are_named(self, rows, settings, message):
        with self.assertRaisesRegex(UserError, f"a.tsv.*{message}"):
            read(self.write("a.tsv", tsv(*rows)), **settings)

    @parameterized.parameters(
        ({"label": 1}, "no 'text'"),
        ({"text": ["a"], "label": 1}, "list"),
        ({"text": "\ud83d", "label": 1}, "surrogate"),
    )
    def test_a_faulty_record_is_located(self, record, message):
        with self.assertRaisesRegex(UserError, f"a.jsonl, line 2: .*{message}"):
            read(self.write("a.jsonl", jsonl({"text": A, "label": 0}, record)))

    def test_what_the_csv_module_writes_is_read_back(self):
        texts = st.text('ab ,;|"\n\t', max_size=12).map(lambda text: f"a{text}")

        @settings(max_examples=60, derandomize=True, deadline=None, database=None)
        @given(st.lists(st.tuples(texts, st.sampled_from("xy")), min_size=1, max_size=6))
        def check(rows):
            csv.writer(content := io.StringIO()).writerows([("text", "label"), *rows])
            self.assertEqual(read(self.write("a.csv", content.getvalue())), rows)

        check()

    @parameterized.parameters(
        ("sst2/dev.tsv.gz", 872, 1),
        ("mrpc/train.tsv.gz", 3668, 2),
        ("rte/train.tsv.gz", 2490, 2),
        ("stsb/sts-train.csv.gz", 5749, 2),
        ("stsb/sts-test.csv.gz", 1379, 2),
        ("nli/dev.jsonl.gz", 9842, 2),
    )
    def test_published_files_have_their_published_counts(self, name, count, texts):
        self.assertEqual([len(example) - 1 for example in read(shared(name))], [texts] * count)

    def test_the_sample_reads(self):
        self.assertEqual({label for _, label in read(SAMPLES / "classify")}, {"positive", "negative"})


class RewritesTest(FileTest):
    @parameterized.parameters(
        (["input|target", f"{A}|{B}"], (A,)),
        (["summary|id|article", f"{B}|1|{A}"], (A,)),
        (["english|german", f"{A}|{B}"], (A,)),
        (["reply|prompt", f"{B}|{A}"], (A,)),
        ([f"{A}|{B}"], (A,)),
        (["question|context|answer", f"Who?|{A}|{B}"], ("Who?", A)),
    )
    def test_the_target_is_found_and_never_taken_for_input(self, rows, texts):
        path = self.write("a.tsv", tsv(*rows))
        for labelled, target in ((True, B), (False, None)):
            (example,) = read_rewrites(path, Reading(), labelled=labelled)
            self.assertEqual(example[:2], (texts, target))

    def test_an_empty_target_is_located(self):
        with self.assertRaisesRegex(UserError, "line 3: the target"):
            list(read_rewrites(self.write("a.csv", "input,target\na,b\nc,\n"), Reading(), labelled=True))

    def test_the_sample_reads(self):
        self.assertLen(list(read_rewrites(str(SAMPLES / "text_to_text"), Reading(), labelled=True)), 620)


if __name__ == "__main__":
    absltest.main()
