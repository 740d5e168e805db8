import contextlib
import json
import random

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.answer.data import read_questions
from mlm.tasks.classify.data import read_labelled, read_rewrites
from mlm.tasks.embed.data import read_related
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.labels import Labels
from mlm.tasks.tag.data import read_tagged
from mlm.text.readers.examples import Reading
from tests.task_files import FileTest, jsonl, tsv

READING = Reading()
QUESTION = {"id": "q", "question": "Who?", "answers": [{"text": "Bo", "answer_start": 0}]}
FILES = [
    ("a.csv", 'text,label\n"Good, I say",1\nNot so good,0\n'),
    ("a.tsv", tsv("Who ran?|Bo ran far.|1.5", "Who sat?|Al sat down.|2")),
    ("a.txt", "Bo B-PER\nran O\n\nAl B-PER\n"),
    ("a.json", json.dumps({"data": [{"paragraphs": [{"context": "Bo ran.", "qas": [QUESTION]}]}]}, indent=1)),
    ("a.jsonl", jsonl({"tokens": ["Bo", "ran"], "tags": ["B-PER", "O"]})),
    ("a.jsonl", jsonl({"premise": "Bo ran.", "hypothesis": "Bo moved.", "label": "entailment"})),
    ("a.jsonl", jsonl({"query": "Who?", "pos": ["Bo ran."], "neg": [{"text": "Al sat."}], "labels": [1, 0]})),
]
SCRAPS = ["", "\t", "\n", ",", '"', "[]", "{}", "null", "-1", " ", "#", "\0", "[", '""']
VALUES = [None, 1, -1.5, True, "", "[]", [], {}, [None], [[1]], {"text": None}, {"text": [{}]}]


def damaged(content, rng):
    """With a stretch of text replaced, or in JSON, more often a value."""
    if content.startswith("{") and rng.random() < 0.8:

        def swap(fields):
            return {name: rng.choice(VALUES) if rng.random() < 0.2 else fields[name] for name in fields}

        return jsonl(json.loads(content, object_hook=swap))
    start = rng.randrange(len(content))
    return content[:start] + rng.choice(SCRAPS) + content[start + rng.choice([0, 1, 5, 30]) :]


def readers(path):
    yield lambda: list(read_related(path, READING))
    yield lambda: list(read_documents(path, READING))
    for read in (read_labelled, read_rewrites, read_tagged, read_questions):
        for labelled in (True, False):
            yield lambda read=read, labelled=labelled: list(read(path, READING, labelled=labelled))


class DamageTest(FileTest):
    @parameterized.parameters(*FILES)
    def test_every_reader_gives_examples_or_a_message(self, name, content):
        rng, read_somehow = random.Random(0), 0
        for _ in range(20):
            for read in readers(self.write(name, damaged(content, rng))):
                with contextlib.suppress(UserError):
                    examples = read()
                    read_somehow += bool(examples)
                    if examples and getattr(examples[0], "label", None) is not None:
                        Labels.found_in(examples, READING).encode(examples, READING)
        self.assertGreater(read_somehow, 0)


if __name__ == "__main__":
    absltest.main()
