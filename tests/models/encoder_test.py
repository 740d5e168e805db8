import jax
import numpy as np
from absl.testing import absltest, parameterized

from tests import recipes

SEGMENTS = np.repeat([[1, 2, 0]], [17, 25, 6], axis=1)


class EncoderTest(parameterized.TestCase):
    @parameterized.parameters("mlm_base", "bert", "deberta", "t5", "modernbert")
    def test_a_document_is_untouched_by_its_neighbour_and_chosen_states_equal_all(self, name):
        setup, at = recipes.setup(name), np.array([[40, 3, 20]])
        encoder = setup.model_def.bind(setup.first_weights()).encoder
        encode = jax.jit(lambda tokens: (encoder(tokens, SEGMENTS), encoder(tokens, SEGMENTS, positions=at)))
        tokens, others = np.random.default_rng(0).integers(5, 50, (2, 1, 48))
        (states, chosen), (altered, _) = encode(tokens), encode(np.where(SEGMENTS == 2, tokens, others))
        np.testing.assert_array_equal(states[SEGMENTS == 2], altered[SEGMENTS == 2])
        self.assertGreater(abs(states - altered)[SEGMENTS == 1].max(), 0.1)
        np.testing.assert_allclose(chosen[0], states[0, at[0]], atol=1e-5)


if __name__ == "__main__":
    absltest.main()
