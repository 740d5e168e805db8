import tracemalloc

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies

from mlm.pipeline.packing import PackedRows
from tests.pipeline.stores import SPECIAL, huge_store, numbered, segments_in, store_of


class PackingTest(absltest.TestCase):
    @hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @hypothesis.given(
        strategies.lists(strategies.sampled_from([1, 2, 5, 13, 30, 300]), min_size=1, max_size=20),
        strategies.integers(8, 128),
        strategies.sampled_from([(True, 2), (False, 2), (False, 9)]),
    )
    def test_every_token_comes_once_and_every_part_is_framed(self, lengths, length, layout):
        documents, (opened, gap) = numbered(lengths), layout
        rows = PackedRows(store_of(documents), length, SPECIAL, opened=opened, gap=gap)
        taken = rows.take(range(len(rows)))
        parts = list(segments_in(taken))
        self.assertEqual(
            [token for part in parts for token in part[opened:-1]], list(range(5, 5 + sum(lengths)))
        )
        self.assertEqual({part[-1] for part in parts}, {SPECIAL.end})
        self.assertEqual({part[0] == SPECIAL.start for part in parts}, {opened})
        firsts = {document[0] for document in documents}
        self.assertFalse(any(firsts & set(part[opened + 1 :]) for part in parts))
        np.testing.assert_array_equal(taken["segments"] == 0, taken["tokens"] == SPECIAL.pad)

    def test_rows_are_98_percent_real_even_with_short_documents(self):
        rows = PackedRows(store_of(numbered(np.random.default_rng(0).integers(3, 40, 2_000))), 128, SPECIAL)
        self.assertGreater((rows.take(range(len(rows)))["segments"] > 0).mean(), 0.98)

    def test_overlapping_names_the_rows_that_share_text_at_another_length(self):
        store = store_of(numbered([50, 7, 300, 90, 400]))
        short, long = PackedRows(store, 16, SPECIAL), PackedRows(store, 128, SPECIAL)
        held_out = np.array([8, 9, 40, len(short) - 1])
        text = short.take(held_out)["tokens"]
        sharing = np.isin(long.take(range(len(long)))["tokens"], text[text > 4]).any(axis=1)
        np.testing.assert_array_equal(long.overlapping(short, held_out), np.flatnonzero(sharing))

    def test_the_last_rows_of_100_billion_tokens_are_right_and_need_no_table(self):
        store = huge_store(100 * 10**9, documents=10**6)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        rows, longer = PackedRows(store, 16, SPECIAL), PackedRows(store, 512, SPECIAL)
        self.assertGreater(len(rows), 2**32)
        last = np.arange(len(rows) - 80, len(rows))
        tokens = rows.take(last)["tokens"]
        self.assertEqual(tokens[tokens > 4].tolist(), list(range(5, 1005)))
        self.assertEqual(longer.overlapping(rows, last)[-1], len(longer) - 1)
        self.assertTrue((rows.take(np.arange(200) * (len(rows) // 200))["segments"] == 1).any(axis=1).all())
        self.assertLess(tracemalloc.get_traced_memory()[1], 1 << 20)


if __name__ == "__main__":
    absltest.main()
