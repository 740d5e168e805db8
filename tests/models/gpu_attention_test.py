import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models import gpu_attention, kernels
from mlm.models.gpu_attention import TILE

layout_of = jax.jit(gpu_attention.layout_of, static_argnums=1)


class LayoutTest(parameterized.TestCase):
    """The kernel's results are checked in `kernels_test`, beside splash's."""

    def test_tiles_beyond_the_document_or_the_window_are_skipped(self):
        segments = np.repeat([1, 2, 3, 0], [TILE, 4 * TILE, TILE - 1, 1])[None]
        for window, first, stop in (
            (0, [0, 1, 1, 1, 1, 5], [1, 5, 5, 5, 5, 6]),
            (TILE, [0, 1, 1, 2, 3, 5], [1, 3, 4, 5, 5, 6]),
        ):
            layout = layout_of(segments, window)
            self.assertEqual((layout.first.tolist(), layout.stop.tolist()), ([first], [stop]))

    @parameterized.parameters(0, 1, TILE + 1)
    def test_no_visible_pair_is_skipped_whatever_the_order_of_documents(self, window):
        random, places = np.random.default_rng(0), np.arange(8 * TILE)
        runs = np.cumsum(random.random((50, len(places))) < 0.02, axis=1)
        segments = np.take_along_axis(random.integers(9, size=runs.shape), runs, axis=1)
        visible = kernels.same_document(segments, segments)
        row, query, key = np.nonzero(visible & (abs(places - places[:, None]) <= (window or np.inf)))
        _, first, stop = jax.device_get(layout_of(segments, window))
        self.assertTrue((first[row, query // TILE] <= key // TILE).all())
        self.assertTrue((stop[row, query // TILE] > key // TILE).all())


if __name__ == "__main__":
    absltest.main()
