import collections
import io
import tracemalloc

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.answer.data import read_questions
from mlm.tasks.classify.data import read_labelled
from mlm.tasks.embed.data import read_related
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.tag.data import read_tagged
from mlm.text.readers.examples import Answer, Reading
from tests.marks import slow
from tests.task_files import FileTest, jsonl, piped


class Trickle(io.RawIOBase):
    """A pipe whose writer sends one line at a time."""

    def __init__(self, content):
        self.unsent = content.encode().splitlines(keepends=True)

    def readable(self):
        return True

    def readinto(self, buffer):
        line = self.unsent.pop(0) if self.unsent else b""
        buffer[: len(line)] = line
        return len(line)


class InputsTest(FileTest):
    @parameterized.parameters(
        "Well, text\nnext\n",
        jsonl({"text": "Well, text"}, {"text": "next"}),
        '\ufeffid,text\r\n1,"Well, text"\r\n2,next\r\n',
        "sentence\tlabel\nWell, text\t1\nnext\t0\n",
    )
    def test_a_pipe_gives_each_example_before_reading_the_next(self, content):
        pipe = Trickle(content)
        with piped(io.BufferedReader(pipe)):
            examples = read_labelled("-", Reading(), labelled=False)
            self.assertEqual(next(examples).texts, ("Well, text",))
            self.assertLen(pipe.unsent, 1)
            self.assertEqual([example.texts for example in examples], [("next",)])

    @parameterized.parameters("text, sentence", "{braces} first", "[1] A note", '"quoted', "")
    def test_prose_is_not_taken_for_a_header_or_json(self, line):
        with piped(f"{line}\nnext\n"):
            examples = list(read_labelled("-", Reading(), labelled=False))
        self.assertEqual([example.texts for example in examples], [(line,), ("next",)])

    def test_a_fault_in_a_pipe_is_located(self):
        with piped('{"text": "a"}\n{"te'), self.assertRaisesRegex(UserError, "standard input, line 2"):
            list(read_labelled("-", Reading(), labelled=False))

    def test_tags_can_be_piped(self):
        with piped("Bo S-PER\n\nran O\n"):
            self.assertEqual(
                [found.tags for found in read_tagged("-", Reading(), labelled=True)], [["B-PER"], ["O"]]
            )

    @parameterized.parameters(
        (
            "a.jsonl",
            '{{"text": "{}", "label": 1}}\n',
            lambda path: read_labelled(path, Reading(), labelled=True),
        ),
        ("a.conll", "{} B-A\n\n", lambda path: read_tagged(path, Reading(), labelled=True)),
        (
            "a.jsonl",
            '{{"premise": "{}", "hypothesis": "b", "label": "entailment"}}\n',
            lambda path: read_related(path, Reading()),
        ),
    )
    @slow
    def test_memory_does_not_grow_with_the_file(self, name, row, read):
        path = self.write(name, "".join(row.format(f"{number:010000}") for number in range(2000)))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        collections.deque(read(path), maxlen=0)
        self.assertLess(tracemalloc.get_traced_memory()[1], 8_000_000)  # The file has 20 MB.

    @slow
    def test_tfds_data_sets_are_read(self):
        from tests.text import data_sets  # TFDS is slow to import.

        with data_sets.data_dir(self.folder / "data"), data_sets.local_downloads(self.folder / "downloads"):
            reviews = list(read_labelled("tfds:glue/sst2@validation", Reading(), labelled=True))
            questions = list(read_questions("tfds:squad/v2.0", Reading(), labelled=True))
            digests = {fingerprint(f"tfds:glue/sst2@{split}", Reading()) for split in ("train", "validation")}
        self.assertCountEqual(
            [review[:2] for review in reviews],
            [(("never gets going",), "negative"), (("a small wonder",), "positive")],
        )
        self.assertEqual(
            {found.id: found.answers for found in questions}, {"q1": (Answer("1963", 25),), "q2": ()}
        )
        self.assertLen(digests, 2)


if __name__ == "__main__":
    absltest.main()
