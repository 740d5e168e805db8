import json
from unittest import mock

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.answer.data import read_questions
from mlm.text.readers import records
from mlm.text.readers.examples import Answer, Reading
from tests.shared_data import shared
from tests.task_files import SAMPLES, FileTest, jsonl

PASSAGE = ' A {stone},  "é" and one more.'
ONE = (Answer("one", 21),)


def read(source, *, labelled=True):
    return list(read_questions(str(source), Reading(), labelled=labelled))


def squad(start):
    questions = [
        {"id": "q1", "question": "Why?", "answers": [], "is_impossible": True},
        {"id": "q2", "question": "How many?", "answers": [{"text": "one", "answer_start": start}]},
    ]
    return {"data": [{"title": "T", "paragraphs": [{"qas": questions, "context": PASSAGE}]}]}


class QuestionsTest(FileTest):
    @parameterized.parameters(None, 1)
    def test_squad_is_flattened(self, indent):
        path = self.write("a.json", json.dumps(squad(21), indent=indent))
        self.assertEqual(
            [found[:4] for found in read(path)],
            [("Why?", PASSAGE, (), "q1"), ("How many?", PASSAGE, ONE, "q2")],
        )
        self.assertEqual([found.answers for found in read(path, labelled=False)], [None, None])

    @parameterized.parameters(None, 1)
    def test_a_wrong_offset_is_located(self, indent):
        with self.assertRaisesRegex(
            UserError, "a.json, (line|item) 1, question 'q2': .* '20'; it is found at 21"
        ):
            read(self.write("a.json", json.dumps(squad(20), indent=indent)))

    @parameterized.parameters(
        ({"answers": {"text": ["one"], "answer_start": [21]}}, ONE),
        ({"answers": {"text": [], "answer_start": []}}, ()),
        ({"answers": [{"text": "one", "answer_start": 6}]}, (Answer("one", 6),)),
        ({"answers": ["one"]}, ONE),
        (
            {"answers": "{'text': array(['one'], dtype=object), 'answer_start': array([21], dtype=int32)}"},
            ONE,
        ),
        ({"answer": "one"}, ONE),
        ({"answer": "one", "answer_start": "21"}, ONE),
        ({"answer": ""}, ()),
    )
    def test_flat_forms_agree(self, fields, answers):
        (found,) = read(self.write("a.jsonl", jsonl({"context": PASSAGE, "question": "Q?", **fields})))
        self.assertEqual(found[:4], ("Q?", PASSAGE, answers, "1"))

    @parameterized.parameters(
        ({"answers": "[str.lower('ONE')]"}, "not in the passage"),
        ({"answer": "two"}, "not in the passage"),
        ({"answer": "more", "answer_start": -5}, "does not start at"),
        ({"answers": {"text": ["one"], "answer_start": []}}, "differ in number"),
        ({"answers": [{"span": "one"}]}, "no 'text'"),
        ({"answers": [], "is_impossible": False}, "is_impossible is false"),
        ({"qas": [3]}, "not a list of objects"),
    )
    def test_a_faulty_answer_is_located(self, fields, message):
        with self.assertRaisesRegex(UserError, f"a.jsonl, line 1.*{message}"):
            read(self.write("a.jsonl", jsonl({"context": PASSAGE, "question": "Q?", **fields})))

    @parameterized.parameters(
        ('{\n"data": [\n{]', "not valid JSON.*line 3"),
        ("[" * 500_000, "too deeply"),
        ("[" + " " * 600_000, "600,000 characters"),
    )
    def test_broken_or_huge_json_is_refused(self, content, message):
        with (
            mock.patch.object(records, "MAX_JSON_CHARACTERS", 600_000),
            self.assertRaisesRegex(UserError, message),
        ):
            read(self.write("a.json", content))

    def test_squad_has_its_published_counts(self):
        questions = read(shared("squad/dev-v2.0-part.json.gz"))
        self.assertEqual((len(questions), sum(not found.answers for found in questions)), (6078, 3168))

    def test_the_sample_reads(self):
        questions = read(SAMPLES / "answer")
        self.assertEqual((len(questions), sum(not found.answers for found in questions)), (348, 87))


if __name__ == "__main__":
    absltest.main()
