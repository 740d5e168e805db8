from unittest import mock

import numpy as np
from absl.testing import absltest

from mlm.errors import UserError
from mlm.pipeline.batches import Batches, EvaluationRows, TrainingBatches, TrainingRows, TwoPhases
from mlm.pipeline.packing import PackedRows
from tests.pipeline.stores import SPECIAL, numbered, store_of


def rows_of(count):
    return PackedRows(store_of(numbered([14 * count])), 16, SPECIAL)


class BatchesTest(absltest.TestCase):
    def test_each_epoch_has_every_kept_row_once_in_a_new_order(self):
        held_out = EvaluationRows.held_out_of(rows := rows_of(210), tokens=160).indices
        batches = TrainingBatches([TrainingRows(rows, held_out)], batch=8, seed=0)
        first, second = np.concatenate([batches.indices(step)[0] for step in range(50)]).reshape(2, 200)
        for epoch in (first, second):
            self.assertCountEqual([*epoch, *held_out], range(210))
            self.assertLess(abs(np.corrcoef(epoch, np.arange(200))[0, 1]), 0.25)
        self.assertLess((first == second).mean(), 0.1)
        other_seed = TrainingBatches([TrainingRows(rows, held_out)], batch=8, seed=1)
        self.assertNotEqual(other_seed.indices(0)[0].tolist(), first[:8].tolist())

    def test_no_epoch_of_any_source_or_nearby_seed_has_the_order_of_another(self):
        sources, orders = [TrainingRows(rows_of(20), share=0.5)] * 2, set()
        for seed in range(4):
            batches = TrainingBatches(sources, batch=40, seed=seed)
            orders |= {tuple(order) for epoch in range(4) for order in batches.indices(epoch).values()}
        self.assertLen(orders, 4 * 4 * 2)

    def test_the_first_version_has_the_order_that_its_release_had(self):
        batches = TrainingBatches([TrainingRows(rows_of(10), share=0.5)] * 2, batch=8, seed=3, version=1)
        self.assertEqual([x.tolist() for x in batches.indices(3).values()], [[4, 3, 2, 1], [5, 3, 7, 9]])

    def test_starting_at_a_late_step_reads_no_earlier_row(self):
        batches = TrainingBatches([TrainingRows(rows := rows_of(50))], batch=4, seed=0)
        with mock.patch.object(rows, "take", wraps=rows.take) as take:
            (late,) = batches.prefetch(1_000_000, 1_000_001)
        self.assertEqual(take.call_count, 1)
        np.testing.assert_array_equal(late["tokens"], batches[1_000_000]["tokens"])

    def test_sources_are_drawn_by_their_shares_and_a_small_one_repeats_evenly(self):
        sources = [TrainingRows(rows_of(500), share=0.7), TrainingRows(rows_of(10), share=0.3)]
        drawn = [TrainingBatches(sources, batch=10, seed=0).indices(step) for step in range(50)]
        large, small = (np.concatenate([step[owner] for step in drawn]) for owner in (0, 1))
        self.assertAlmostEqual(len(small), 150, delta=1)
        self.assertLen(set(large), len(large))
        self.assertLessEqual(np.ptp(np.bincount(small)), 1)

    def test_under_new_shares_each_source_goes_on_with_rows_that_it_has_not_given(self):
        sources = [TrainingRows(rows_of(200), share=0.7), TrainingRows(rows_of(200), share=0.3)]
        first = TrainingBatches(sources, batch=10, seed=0)
        drawn = [each.indices(step) for each in (first, first.after(13, [0.2, 0.8])) for step in range(13)]
        for owner, expected in enumerate([117, 143]):
            rows = np.concatenate([step[owner] for step in drawn])
            self.assertAlmostEqual(len(rows), expected, delta=1)
            self.assertLen(set(rows), len(rows))

    def test_any_part_of_a_batch_is_those_rows_of_the_whole(self):
        rng = np.random.default_rng(0)
        one = TrainingBatches([TrainingRows(rows_of(50))], batch=8, seed=0)
        sources = [TrainingRows(rows_of(40), share=0.6), TrainingRows(rows_of(10), share=0.4)]
        phases = TwoPhases(one, 20, TrainingBatches(sources, batch=6, seed=0, filler=4))
        for step in range(60):
            whole = phases[step]["tokens"]
            places = np.sort(rng.choice(len(whole), rng.integers(1, 5), replace=False))
            for part in (TwoPhases.part, Batches.part):
                rows = part(phases, step, mock.Mock(return_value=places))
                np.testing.assert_array_equal(rows["tokens"], whole[places])

    def test_a_host_reads_only_its_own_rows(self):
        batches = TrainingBatches([TrainingRows(rows := rows_of(50))], batch=8, seed=0)
        with mock.patch.object(rows, "take", wraps=rows.take) as take:
            list(batches.prefetch(3, 4, lambda count: np.arange(count // 2, count)))
            list(EvaluationRows(rows, np.arange(13)).batches(8, np.arange(4, 8)))
        read = [call.args[0].tolist() for call in take.call_args_list]
        self.assertEqual(read, [batches.indices(3)[0][4:].tolist(), [4, 5, 6, 7], [12, -1, -1, -1]])

    def test_evaluation_has_each_row_once_and_pads_the_last_batch(self):
        batches = list(EvaluationRows.spread_over(rows_of(13)).batches(8))
        self.assertEqual(
            np.concatenate([indices for indices, _ in batches]).tolist(), [*range(13), -1, -1, -1]
        )
        self.assertFalse(batches[-1][1]["segments"][5:].any())

    def test_one_row_is_too_little_to_hold_any_out(self):
        with self.assertRaisesRegex(UserError, "14 tokens, which fill one row of 16"):
            EvaluationRows.held_out_of(rows_of(1), tokens=100)


if __name__ == "__main__":
    absltest.main()
