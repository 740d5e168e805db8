import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models.dropout import Dropout


def values(dropout):
    return dropout(np.ones((16, 128, 64)), 0.1)


def attention_weights(dropout):
    return dropout.for_attention(0.1, 4)(np.ones((16, 4, 32, 64)), np.arange(32), np.arange(64))


class DropoutTest(parameterized.TestCase):
    @parameterized.parameters(values, attention_weights)
    def test_values_are_dropped_at_the_rate_and_independently_along_every_axis(self, draw):
        drop = Dropout(jax.random.split(jax.random.key(0), 16))
        kept = np.stack([draw(drop) for _ in range(8)])
        np.testing.assert_allclose(np.unique(kept), [0, 1 / 0.9], rtol=1e-6)
        self.assertAlmostEqual(kept.mean(), 1, delta=0.0015)
        for axis in range(kept.ndim):
            for shift in (1, 2, 3):
                self.assertLess(
                    abs(np.corrcoef(kept.ravel(), np.roll(kept, shift, axis).ravel())[0, 1]), 0.004
                )
        # A sequence that is too even would drop nearly as many from every vector.
        self.assertAlmostEqual((kept == 0).sum(axis=-1).var() / (64 * 0.1 * 0.9), 1, delta=0.04)


if __name__ == "__main__":
    absltest.main()
