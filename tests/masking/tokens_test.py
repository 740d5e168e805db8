import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm import masking


def over_seeds(function, count):
    return jax.device_get(jax.jit(jax.vmap(function))(jax.random.split(jax.random.key(0), count)))


class TokensTest(parameterized.TestCase):
    def test_200_tokens_give_24_masked_3_random_3_kept_and_170_untouched(self):
        tokens = jnp.arange(5, 205)

        def corrupt(key):
            chosen = masking.choose_tokens(key, jnp.ones(200, bool), 0.15)
            other_key = jax.random.fold_in(key, 1)
            return chosen, masking.corrupt_tokens(other_key, tokens, chosen, mask_id=4, text_ids=tokens + 200)

        chosen, inputs = over_seeds(corrupt, 2_000)
        same = inputs == np.asarray(tokens)
        counts = [(inputs == 4), (inputs >= 205), same & chosen, same & ~chosen]
        np.testing.assert_allclose([flags.sum(1).mean() for flags in counts], [24, 3, 3, 170], atol=0.15)
        np.testing.assert_allclose(chosen.mean(axis=0), 0.15, atol=0.035)

    @parameterized.product(maskable=[1, 5, 126], rate=[0.15, 0.4, 1.0])
    def test_the_rate_holds_for_any_count_and_the_slots_always_suffice(self, maskable, rate):
        flags = (np.arange(128) > 0) & (np.arange(128) <= maskable)
        chosen = over_seeds(lambda key: masking.choose_tokens(key, flags, rate), 4_000)
        self.assertAlmostEqual(chosen.sum(1).mean(), rate * maskable, delta=0.03)
        self.assertLessEqual(chosen.sum(1).max(), masking.most_chosen(maskable, rate))
        self.assertFalse(chosen[:, ~flags].any())

    def test_words_are_chosen_whole_and_end_at_control_tokens(self):
        rng = np.random.default_rng(0)
        starts, maskable = rng.random(200) < 0.6, rng.random(200) < 0.95
        chosen = over_seeds(lambda key: masking.choose_words(key, maskable, starts, 0.15), 500)
        joined = (~starts & maskable & np.roll(maskable, 1))[1:]
        np.testing.assert_array_equal(chosen[:, 1:][:, joined], chosen[:, :-1][:, joined])
        cut_off = (~starts & maskable & ~np.roll(maskable, 1)).nonzero()[0]
        self.assertTrue((chosen[:, cut_off] != chosen[:, cut_off - 2]).any())
        self.assertFalse(chosen[:, ~maskable].any())
        self.assertAlmostEqual(chosen.sum(1).mean() / maskable.sum(), 0.15, delta=0.002)

    def test_swaps_can_follow_frequencies(self):
        def swap(key):
            options = {"mask_share": 0, "random_share": 1, "frequencies": np.array([6.0, 1.0, 3.0])}
            row, chosen = jnp.zeros(100, int), jnp.ones(100, bool)
            return masking.corrupt_tokens(
                key, row, chosen, mask_id=4, text_ids=np.array([7, 8, 9]), **options
            )

        shares = np.bincount(over_seeds(swap, 300).ravel())[7:] / 30_000
        np.testing.assert_allclose(shares, [0.6, 0.1, 0.3], atol=0.01)


if __name__ == "__main__":
    absltest.main()
