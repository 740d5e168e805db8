import itertools

from absl.testing import absltest

from mlm.pipeline.framing import Framer, owners, windows
from tests import task_models


class FramingTest(absltest.TestCase):
    def test_pairs_are_truncated_as_transformers_does_and_counted(self):
        framer, theirs = Framer(task_models.loaded("bare").tokenizer, 14), task_models.saved("bare")[2]
        pairs = [
            ("a" * first, "b" * second) for first, second in itertools.product([1, 5, 6, 7, 11], repeat=2)
        ]
        for item, pair in zip(framer.frame_texts(pairs), pairs, strict=True):
            expected = theirs(*pair, truncation=True, max_length=14)
            self.assertEqual(item.tokens.tolist(), expected["input_ids"], pair)
            self.assertEqual(item.second, expected["token_type_ids"].index(1))
        with self.assertLogs("mlm") as logs:
            framer.report()
        self.assertIn("Truncated 15 of 25 inputs to 14 tokens", logs.output[0])

    def test_cutting_before_tokenizing_changes_no_pair(self):
        tokenizer = task_models.loaded("bare").tokenizer
        texts = ["a b", "c " * 15, "d " * 16, "e " * 2_000, "f " * 2_001, "g" + " " * 9_000 + "h " * 40]
        pairs = list(itertools.product(texts, repeat=2))
        for framer in (Framer(tokenizer, 14), Framer(tokenizer, 15)):
            for item, (first, second) in zip(framer.frame_texts(pairs, "q "), pairs, strict=True):
                whole = framer.frame(tokenizer.encode(f"q {first}").ids, tokenizer.encode(second).ids)
                self.assertEqual((item.tokens.tolist(), item.second), (whole.tokens.tolist(), whole.second))

    def test_every_position_is_owned_by_the_window_that_gives_it_most_context(self):
        for size, room in itertools.product(range(25), range(1, 9)):
            for stride in range(1, room + 1):
                spans = windows(size, room, stride)
                self.assertLen(owner := owners(spans), size)
                for position, number in enumerate(owner):
                    context = [min(position - span.start, span.stop - 1 - position) for span in spans]
                    self.assertIn(position, spans[number])
                    self.assertEqual(context[number], max(context))


if __name__ == "__main__":
    absltest.main()
