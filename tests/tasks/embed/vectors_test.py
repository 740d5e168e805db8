from pathlib import Path

import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.tasks.embed.vectors import nearest, write_vectors


class VectorsTest(parameterized.TestCase):
    def test_the_nearest_are_those_of_a_full_sort_however_the_rows_are_cut_and_tied(self):
        for random in map(np.random.default_rng, range(50)):
            queries, rows = (random.integers(-2, 3, (count, 3)).astype(np.float32) for count in (4, 30))
            blocks, top = np.split(rows, np.sort(random.integers(31, size=3))), random.integers(1, 40)
            scores, found = nearest(queries, blocks, top)
            np.testing.assert_array_equal(found, np.argsort(-queries @ rows.T, kind="stable")[:, :top])
            np.testing.assert_array_equal(scores, np.take_along_axis(queries @ rows.T, found, axis=1))

    @parameterized.parameters(1, 100_003)
    def test_numpy_reads_what_was_written_in_blocks(self, count):
        path = Path(self.create_tempdir()) / "vectors.npy"
        vectors = np.random.default_rng(0).random((count, 2), np.float32)
        self.assertEqual(write_vectors(path, np.array_split(vectors, 3)), vectors.shape)
        np.testing.assert_array_equal(np.load(path), vectors, strict=True)

    def test_a_failure_half_way_leaves_the_old_file(self):
        def blocks():
            yield np.ones((2, 2))
            raise UserError("a ragged row")

        path = Path(self.create_tempfile("vectors.npy", "old"))
        with self.assertRaisesRegex(UserError, "ragged"):
            write_vectors(path, blocks())
        self.assertEqual((list(path.parent.iterdir()), path.read_text()), ([path], "old"))


if __name__ == "__main__":
    absltest.main()
