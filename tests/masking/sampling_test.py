import jax
import numpy as np
from absl.testing import absltest

from mlm.masking import sample_tokens, swap_tokens


class SamplingTest(absltest.TestCase):
    def test_samples_follow_the_softmax_over_allowed_ids(self):
        rng = np.random.default_rng(0)
        logits, allowed = rng.normal(0, 1.5, 37).astype(np.float32), np.arange(37) % 9 > 1
        logits[0] = 30
        draws = rng.random((100_000, 2), np.float32)
        samples = sample_tokens(draws, np.broadcast_to(logits, (100_000, 37)), allowed)
        expected = np.exp(logits) * allowed / (np.exp(logits) * allowed).sum()
        np.testing.assert_allclose(np.bincount(samples, minlength=37) / 100_000, expected, atol=0.004)

    def test_extreme_draws_give_no_forbidden_id(self):
        allowed = (np.arange(1_000) > 40) & (np.arange(1_000) < 900)
        logits = np.random.default_rng(0).normal(0, 10, (2, 1_000)).astype(np.float32)
        draws = np.array([[0, 0], [1 - 2**-24] * 2], np.float32)
        self.assertTrue(allowed[sample_tokens(draws, logits, allowed)].all())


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
