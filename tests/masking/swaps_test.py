import jax
import numpy as np
from absl.testing import absltest

from mlm.masking import swap_tokens


class SwapsTest(absltest.TestCase):
    def test_the_shares_are_as_set_and_padding_stays(self):
        tokens, segments = np.zeros(64, np.int32), np.repeat([1, 2, 3, 0], 16)
        neighbours = np.arange(1, 16)[None]

        def swap(key):
            return swap_tokens(key, tokens, segments, neighbours, rate=0.4, spared=0.25)

        rows = np.asarray(jax.jit(jax.vmap(swap))(jax.random.split(jax.random.key(0), 2_000)))
        documents = rows[:, :48].reshape(-1, 16)
        touched = documents[documents.any(axis=1)]
        self.assertFalse(rows[:, 48:].any())
        self.assertAlmostEqual(len(touched) / len(documents), 0.75, delta=0.02)
        self.assertAlmostEqual((touched > 0).mean(), 0.4, delta=0.01)
        np.testing.assert_allclose(np.bincount(touched.ravel())[1:] / (touched > 0).sum(), 1 / 15, atol=0.01)


if __name__ == "__main__":
    absltest.main()
