import numpy as np
from absl.testing import absltest, parameterized

from mlm.pipeline.items import Item, Pool
from mlm.pipeline.task_batches import TaskBatches


def numbered(count, seed, texts=1):
    """Examples of very unequal length, each of whose tokens is its number."""
    sizes = np.random.default_rng(seed).lognormal(2.5, 0.6, (count, texts)).astype(int).clip(2, 100)
    return [
        [
            Item(np.full(size, n + 1), labels={"number": np.int32(n)}, target=np.full(1 + n % 5, n + 1))
            for size in each
        ]
        for n, each in enumerate(sizes)
    ]


def batches_of(examples, batch, seed=0):
    return TaskBatches(examples, batch, seed, pad_id=0, lengths=range(8, 513, 8), width=128)


def numbers(rows):
    return sorted(rows["number"][rows["filled"]].tolist())


class TaskBatchesTest(parameterized.TestCase):
    @parameterized.parameters((1, 8, 1), (7, 8, 1), (33, 32, 1), (500, 16, 1), (200, 8, 3))
    def test_each_epoch_has_every_example_once_and_whole(self, count, batch, texts):
        examples = numbered(count, count, texts)
        batches, steps = batches_of(examples, batch), -(-count // batch)
        for epoch in range(2):
            all_rows = [batches[epoch * steps + step] for step in range(steps)]
            self.assertEqual(
                sorted(n for rows in all_rows for n in numbers(rows)), sorted([*range(count)] * texts)
            )
            tokens = np.concatenate([rows["tokens"].ravel() for rows in all_rows])
            sizes = [sum(len(item.tokens) for item in example) for example in examples]
            self.assertEqual(np.bincount(tokens)[1:].tolist(), sizes)

    def test_slots_describe_their_own_tokens_and_targets(self):
        rows = batches_of(numbered(300, 0), 32)[3]
        for row, slot in np.argwhere(rows["filled"]):
            number, inside = rows["number"][row, slot], rows["segments"][row] == slot + 1
            self.assertEqual(set(rows["tokens"][row, inside]), {number + 1})
            self.assertEqual(rows["first"][row, slot], inside.argmax())
            written = rows["targets"][row, rows["target_segments"][row] == slot + 1]
            self.assertEqual(written.tolist(), [number + 1] * (1 + number % 5))

    def test_one_shape_serves_a_run_with_little_padding(self):
        batches = batches_of([[item._replace(target=None)] for (item,) in numbered(4_000, 1)], 32)
        all_rows = [batches[step] for step in range(375)]
        self.assertLen({(rows["tokens"].shape, rows["first"].shape) for rows in all_rows}, 1)
        self.assertGreater(np.mean([rows["segments"] > 0 for rows in all_rows]), 0.75)

    def test_one_long_example_does_not_widen_every_batch(self):
        examples = [[Item(np.ones(8 + n % 9, int))] for n in range(3_199)] + [[Item(np.ones(500, int))]]
        batches = batches_of(examples, 32)
        lengths = sorted(batches[step]["tokens"].shape[1] for step in range(100))
        self.assertLessEqual(lengths[-2], 64)
        self.assertGreaterEqual(lengths[-1], 500)

    def test_a_batch_follows_from_seed_and_step_whatever_the_devices(self):
        examples = numbered(100, 2)
        first, again, other = (batches_of(examples, 8, seed) for seed in (0, 0, 1))
        again.row_multiple = 8
        rows, padded = first[10**6], again[10**6]
        self.assertEqual(len(padded["tokens"]) % 8, 0)
        np.testing.assert_array_equal(rows["tokens"], padded["tokens"][: len(rows["tokens"])])
        self.assertNotEqual(numbers(first[0]), numbers(other[0]))
        self.assertNotEqual(numbers(first[0]), numbers(first[13]))

    def test_a_batch_that_outgrows_the_usual_shape_gets_a_larger_one(self):
        batches = batches_of(numbered(64, 3), 16)
        usual = numbers(batches[0])
        batches.usual_shape = batches.shape = batches.shape._replace(rows=1, slots=1, target_length=1)
        self.assertEqual(numbers(batches[0]), usual)

    def test_a_pool_hands_out_everything_in_nearly_full_rows(self):
        sizes = np.random.default_rng(0).integers(3, 90, 500)
        pool, rows = Pool(sizes.tolist()), []
        while pool.longest:
            rows.append(list(pool.take_row(128, 16)))
        self.assertEqual(sorted(n for row in rows for n in row), list(range(500)))
        self.assertLessEqual(max(sizes[row].sum() for row in rows), 128)
        self.assertGreater(sizes.sum() / (128 * len(rows)), 0.97)


if __name__ == "__main__":
    absltest.main()
