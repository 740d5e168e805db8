import jax
import numpy as np
from absl.testing import absltest

from mlm.models.dropout import Dropout


class DropoutTest(absltest.TestCase):
    def test_values_are_dropped_at_the_rate_and_independently_along_every_axis(self):
        drop = Dropout(jax.random.split(jax.random.key(0), 16))
        kept = np.stack([drop(np.ones((16, 128, 64)), 0.1) for _ in range(8)])
        np.testing.assert_allclose(np.unique(kept), [0, 1 / 0.9], rtol=1e-6)
        self.assertAlmostEqual(kept.mean(), 1, delta=0.0015)
        for axis in range(kept.ndim):
            for shift in (1, 2, 3):
                self.assertLess(
                    abs(np.corrcoef(kept.ravel(), np.roll(kept, shift, axis).ravel())[0, 1]), 0.004
                )
        # A sequence that is too even would drop nearly as many from every vector.
        self.assertAlmostEqual((kept == 0).sum(axis=-1).var() / (64 * 0.1 * 0.9), 1, delta=0.04)
