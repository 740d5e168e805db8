import types

import numpy as np
from absl.testing import absltest

from mlm.errors import UserError
from mlm.pipeline.pairs import FOLLOWS, NO_PAIR, RANDOM, PairedRows
from tests.pipeline.stores import SPECIAL, huge_store, numbered, store_of


def paired(lengths, sentence=7, length=64):
    """Every id occurs once, and those that `sentence` divides are full stops."""
    return PairedRows(store_of(numbered(lengths)), length, stopping(5 + sum(lengths), sentence))


def stopping(size, sentence):
    return types.SimpleNamespace(
        special=SPECIAL,
        size=size,
        is_text=np.arange(size) > 4,
        surface=lambda token: " Word" if token % sentence else ".",
    )


def pairs_in(rows):
    for row in np.flatnonzero(rows["pair_label"] != NO_PAIR):
        inside = rows["segments"][row] == rows["segments"][row, rows["pair_at"][row]]
        tokens, kinds = rows["tokens"][row][inside], rows["types"][row][inside]
        first, second = tokens[kinds == 0], tokens[kinds == 1]
        assert (first[0], first[-1], second[-1]) == (SPECIAL.start, SPECIAL.end, SPECIAL.end)
        assert rows["tokens"][row, rows["pair_at"][row]] == SPECIAL.start
        yield first[1:-1], second[:-1], rows["pair_label"][row]


class PairsTest(absltest.TestCase):
    def test_pairs_at_the_end_of_100_billion_tokens_are_true(self):
        tokenizer = stopping(1005, 7)
        surface = tokenizer.surface
        tokenizer.surface = lambda token: surface(token) if token else "\u3002"  # Each zero is a sentence.
        rows = PairedRows(huge_store(100 * 10**9, documents=10**6), 24, tokenizer)
        pairs = list(pairs_in(rows.take(range(len(rows) - 40, len(rows) - 1))))
        self.assertEqual({label for *_, label in pairs}, {FOLLOWS, RANDOM})
        for first, second, label in pairs:
            self.assertEqual(second[0], first[-1] + 1 if label == FOLLOWS else 0)

    def test_labels_are_true_and_even_and_length_is_no_clue(self):
        lengths = np.random.default_rng(0).integers(20, 600, 200)
        rows = paired(lengths)
        taken = rows.take(range(len(rows)))
        pairs, ends = list(pairs_in(taken)), 5 + np.cumsum(lengths)
        for first, second, label in pairs:
            self.assertEqual((first[-1] % 7, second[0] % 7), (0, 1))
            documents = np.searchsorted(ends, [first[0], second[0], second[-1]], side="right")
            self.assertEqual(documents[0] == documents[1], label == FOLLOWS)
            self.assertEqual(second[0] == first[-1] + 1, label == FOLLOWS)
            self.assertEqual(documents[1], documents[2])
        self.assertGreater(len(pairs), 0.98 * len(rows))
        self.assertAlmostEqual(np.mean([label for *_, label in pairs]), 0.5, delta=0.04)
        means = [
            np.mean([len(second) for _, second, label in pairs if label == n]) for n in (FOLLOWS, RANDOM)
        ]
        self.assertAlmostEqual(*means, delta=3)
        self.assertGreater((taken["segments"] > 0).mean(), 0.98)

    def test_how_the_second_text_ends_is_no_clue(self):
        rows = paired([3] + [28] * 3_000)  # Every document ends in a full stop.
        pairs = list(pairs_in(rows.take(range(len(rows)))))
        endings = [[second[-1] % 7 for _, second, label in pairs if label == n] for n in (FOLLOWS, RANDOM)]
        np.testing.assert_allclose(*(np.bincount(ends) / len(ends) for ends in endings), atol=0.06)

    def test_a_row_follows_from_its_index_and_seed_alone(self):
        rows = paired([200] * 20)
        together, alone = rows.take(range(20), (0, 1))["tokens"], rows.take([7], (0, 1))["tokens"]
        np.testing.assert_array_equal(together[7], alone[0])
        self.assertGreater((together != rows.take(range(20), (0, 2))["tokens"]).any(axis=1).mean(), 0.7)

    def test_neither_side_of_a_split_borrows_text_from_the_other(self):
        rows, held_out = paired([200] * 20), np.array([3, 4, 5, 20, 21, 40, 41, 42])
        training, measuring = rows.split(held_out)
        kept = np.setdiff1d(np.arange(len(rows)), held_out)
        seen = {token for seed in range(5) for token in training.take(kept, (seed,))["tokens"].ravel()}
        measured = measuring.take(held_out)
        self.assertIn(RANDOM, measured["pair_label"])
        self.assertContainsSubset(seen & set(measured["tokens"].ravel()), range(5))

    def test_text_without_pairs_is_refused_with_its_counts(self):
        with self.assertRaisesRegex(UserError, "book.txt has 1 document and about 100 sentences"):
            paired([700]).check("book.txt")
        with self.assertRaisesRegex(UserError, "101 documents and about 101 sentences"):
            paired([3] + [7] * 100).check("lines.txt")


if __name__ == "__main__":
    absltest.main()
