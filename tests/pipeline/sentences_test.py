import itertools

import numpy as np
from absl.testing import absltest, parameterized

from mlm.pipeline.packing import PackedRows
from mlm.pipeline.sentences import SentenceRows
from tests.pipeline.pairs_test import stopping
from tests.pipeline.stores import SPECIAL, numbered, segments_in, store_of

LENGTHS = [300, 3, 41, 1, 500, 90]


def rows_of(share, sentence=7, length=64, separators=1):
    """Every id occurs once, and those that `sentence` divides are full stops."""
    tokenizer = stopping(5 + sum(LENGTHS), sentence)
    tokenizer.separators = separators
    return SentenceRows(store_of(numbered(LENGTHS)), length, tokenizer, share)


def epochs(rows, count):
    return (rows.take(range(len(rows)), (0, epoch)) for epoch in range(count))


class SentenceRowsTest(parameterized.TestCase):
    @parameterized.parameters((7, 64, 1), (2, 8, 1), (5, 33, 2))
    def test_a_document_is_one_sentence_or_two_neighbours_and_rows_stay_full(self, stop, length, separators):
        rows, sizes = rows_of(1, stop, length, separators), set()
        firsts = {int(document[0]) for document in numbered(LENGTHS)}
        for batch in epochs(rows, 5):
            self.assertLessEqual((batch["segments"][:-1] == 0).sum(axis=1).max(), 2)
            for start, *inside, end in segments_in(batch):
                self.assertEqual((start, end), (SPECIAL.start, SPECIAL.end))
                texts = [
                    list(run) for apart, run in itertools.groupby(inside, SPECIAL.end.__eq__) if not apart
                ]
                joined = np.array([token for text in texts for token in text])
                np.testing.assert_array_equal(np.diff(joined), 1)
                self.assertTrue(firsts.isdisjoint(joined[1:].tolist()))
                self.assertTrue(all(token % stop for text in texts for token in text[:-1]))
                if texts[1:]:
                    self.assertEqual((texts[0][-1] % stop, len(inside) - len(joined)), (0, separators))
                sizes.add(len(texts))
        self.assertEqual(sizes, {1, 2})

    def test_every_token_is_shown_in_some_epoch_and_none_twice_in_one(self):
        shown = [batch["tokens"][batch["tokens"] > 4].tolist() for batch in epochs(rows_of(1), 20)]
        self.assertEqual([len(set(each)) for each in shown], list(map(len, shown)))
        self.assertLen(set().union(*shown), sum(LENGTHS))

    def test_the_share_of_rows_is_cut_and_none_without_a_seed(self):
        rows = rows_of(0.3)
        plain = PackedRows(rows.store, rows.length, SPECIAL).take(range(len(rows)))
        np.testing.assert_equal(rows.take(range(len(rows))), plain)
        cut = [(batch["tokens"] != plain["tokens"]).any(axis=1) for batch in epochs(rows, 100)]
        self.assertAlmostEqual(np.mean(cut), 0.3, delta=0.04)

    def test_held_out_documents_and_rows_of_padding_stay_empty(self):
        rows = rows_of(1).without(np.array([4]))
        batch = rows.take([-1, *range(len(rows))], (0, 1))
        self.assertFalse(batch["segments"][0].any())
        self.assertFalse(np.isin(batch["tokens"], numbered(LENGTHS)[4]).any())


if __name__ == "__main__":
    absltest.main()
