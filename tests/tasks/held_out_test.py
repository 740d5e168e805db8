import random

from absl.testing import absltest, parameterized

import mlm
from mlm.config import override
from mlm.tasks.held_out import MIN_HELD_OUT, hold_out, without_copies
from mlm.tasks.shipped import TASKS
from mlm.text.readers.examples import Labelled, Question, Related
from tests.text.folders import FolderTest


def spellings(number):
    return f"Café no. {number}", f"CAFE\u0301 NO. {number}", f" café\u00a0 no.{number}\t"


def numbers(texts):
    return {int("".join(filter(str.isdecimal, text))) for text in texts}


class HoldOutTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("text", "classify", lambda text, n: Labelled((text,))),
        ("first_of_a_pair", "classify", lambda text, n: Labelled((text, "x" * n))),
        ("second_of_a_pair", "classify", lambda text, n: Labelled(("x" * n, text))),
        ("either_of_a_pair", "classify", lambda text, n: Labelled((text, "x" * n)[:: (-1) ** n])),
        ("beside_a_common_question", "classify", lambda text, n: Labelled(("x" * (n % 3), text))),
        ("passage", "answer", lambda text, n: Question("x" * (n % 5), text)),
        ("positive", "embed", lambda text, n: Related("x" * n, text, ("no",))),
    )
    def test_the_spellings_of_a_text_stay_on_one_side(self, task, make):
        texts = [text for number in range(200) for text in spellings(number)]
        examples = [make(text, n) for n, text in enumerate(texts, 1)]
        sides = hold_out(examples, texts_of := TASKS[task].texts)
        train, valid = (numbers("".join(texts_of(each)) for each in side) for side in sides)
        self.assertNoCommonElements(train, valid)
        self.assertCountEqual(sides[0] + sides[1], examples)
        self.assertBetween(len(sides[1]), 60, 150)
        random.Random(0).shuffle(examples)
        self.assertCountEqual(hold_out(examples, texts_of)[1], sides[1])

    @parameterized.parameters((1, 1, 0), (119, 1, 0), (120, 1, MIN_HELD_OUT), (40, 50, 0), (1_000, 1, 101))
    def test_enough_different_examples_are_held_out_or_none(self, different, times, expected):
        examples = [Labelled((str(number),)) for number in range(different)] * times
        self.assertLen(hold_out(examples, TASKS["classify"].texts)[1], expected)

    def test_a_passage_of_the_named_set_is_not_trained_on(self):
        train = [Question("Who?", spellings(number)[0]) for number in range(9)]
        valid = [Question("When?", spellings(0)[1])]
        self.assertEqual(without_copies(train, valid, TASKS["answer"].texts), train[1:])


class FilesTest(FolderTest):
    def table(self, name, rows, spelling=0):
        lines = (f"{spellings(number)[spelling]},{'ab'[number % 2]}\n" for number in rows)
        return self.write(name, "text,label\n" + "".join(lines))

    def read(self, train, valid="", version=2):
        settings = {"data.train": str(train), "data.valid": valid, "data.version": str(version)}
        override(config := mlm.load_config("classify"), settings)
        examples = TASKS[config.objective].read_data(config)
        sides = (numbers(each.texts[0] for each in side) for side in (examples.train, examples.valid))
        return *sides, examples.caveat

    def test_neither_the_named_file_nor_its_copies_nor_a_test_file_is_trained_on(self):
        self.table("a.csv", range(105))
        self.table("test.csv", range(200, 240))
        valid = self.table("b.csv", range(100, 140), spelling=1)
        self.assertEqual(self.read(self.folder, valid), (set(range(100)), set(range(100, 140)), ""))

    def test_figures_that_mean_little_have_a_caveat(self):
        train = self.table("a.csv", range(50))
        self.assertIn("also trained on", self.read(train, train)[2])
        self.assertIn("only 2 different examples", self.read(train, self.table("b.csv", [60, 61] * 20))[2])

    def test_the_first_version_holds_out_what_its_release_did(self):
        self.assertEqual(self.read(self.table("a.csv", range(50)), version=1)[1], {6, 19, 24, 33, 34, 44})


if __name__ == "__main__":
    absltest.main()
