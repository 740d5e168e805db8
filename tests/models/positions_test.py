import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from mlm.models import positions

LENGTH, BASE = 12, 100.0


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@jax.jit
def rotate(x, at=None):
    return positions.rotate(x, LENGTH, BASE, at)


class RotateTest(absltest.TestCase):
    def test_turns_each_pair_as_a_complex_number(self):
        x = normal(2, LENGTH, 3, 8)
        angles = np.arange(LENGTH)[:, None, None] * BASE ** -(np.arange(4) / 4)
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
        np.testing.assert_allclose(rotate(x), np.concatenate([turned.real, turned.imag], -1), atol=1e-5)

    def test_scores_depend_on_distance_alone(self):
        query, key = (rotate(np.tile(x, (1, LENGTH, 1, 1)))[0, :, 0] for x in normal(2, 8))
        scores = np.asarray(query @ key.T)
        np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], atol=1e-5)

    def test_selected_positions_turn_as_they_would_in_their_row(self):
        x, at, rows = normal(2, LENGTH, 3, 8), np.array([[7, 0], [3, 11]]), np.arange(2)[:, None]
        np.testing.assert_allclose(rotate(x[rows, at], at), rotate(x)[rows, at], atol=1e-6)

    def test_gradient_turns_back(self):
        x = normal(2, LENGTH, 3, 8)
        turned, backward = jax.vjp(rotate, x)
        np.testing.assert_allclose(backward(turned)[0], x, atol=1e-5)

    def test_keeps_a_narrow_type(self):
        self.assertEqual(rotate(jnp.ones((1, LENGTH, 1, 8), jnp.bfloat16)).dtype, jnp.bfloat16)


class DistancesTest(absltest.TestCase):
    def test_positions_restart_in_each_document(self):
        segments = jnp.array([[1, 1, 1, 1, 1], [1, 2, 2, 3, 3]])
        self.assertEqual(
            positions.positions_in_documents(segments).tolist(), [[0, 1, 2, 3, 4], [0, 0, 1, 0, 1]]
        )

    def test_by_offset_is_a_gather(self):
        scores, index = normal(2, 3, 5, 10), np.arange(5)
        expected = scores[..., index[:, None], index - index[:, None] + 4]
        np.testing.assert_array_equal(positions.by_offset(jnp.asarray(scores)), expected)

    def test_buckets_widen_with_distance_and_stay_in_their_table(self):
        gaps = np.arange(1, 1_000)
        before, after = (positions.distance_buckets(d, 32, 128, causal=False) for d in (-gaps, gaps))
        self.assertEqual(set(np.diff(before)), {0, 1})
        self.assertEqual((before.min(), before.max()), (1, 15))
        np.testing.assert_array_equal(after, before + 16)

    def test_causal_buckets_are_all_spent_on_the_past(self):
        buckets = positions.distance_buckets(np.arange(-999, 1_000), 32, 128, causal=True)
        self.assertEqual(set(buckets[:999]), set(range(1, 32)))
        self.assertEqual(set(buckets[999:]), {0})

    def test_log_buckets_are_signed_and_exact_nearby(self):
        distances = np.arange(-511, 512)
        buckets = positions.log_buckets(distances, 256, 512)
        np.testing.assert_array_equal(buckets, -buckets[::-1])
        np.testing.assert_array_equal(buckets[abs(distances) <= 128], np.arange(-128, 129))


if __name__ == "__main__":
    absltest.main()
