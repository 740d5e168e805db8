from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax.flatten_util import ravel_pytree

from mlm.models import output_loss
from mlm.models.compute import EXACT, Compute
from mlm.models.output_loss import score_targets
from mlm.runtime.choices import worst_error
from tests import recipes
from tests.marks import slow


class OutputLossTest(parameterized.TestCase):
    @parameterized.product(
        case=[
            (EXACT, 1e-4),
            (Compute(jnp.bfloat16), 0.01),
            (Compute(jnp.bfloat16, jnp.bfloat16), 0.01),
            (Compute(jnp.float16), 0.001),
        ],
        sure=[False, True],
        chunked=[False, True],
    )
    def test_values_and_gradients_are_those_of_optax(self, case, sure, chunked):
        """Where the model is `sure` and right, gradients are tiny differences, and must be as exact."""
        (compute, tolerance), rng = case, np.random.default_rng(0)
        if chunked:
            self.enter_context(mock.patch.multiple(output_loss, _LARGEST_WHOLE=128, _CHUNK=128))
        shapes = (40, 16), (301, 16), (301,)
        x, matrix, bias = (
            rng.normal(0, 0.5, shape).astype(jnp.bfloat16).astype(np.float32) for shape in shapes
        )
        targets, weights = rng.integers(1 if sure else 301, size=40), rng.random(40, np.float32)
        bias[0] += 12 * sure

        def ours(*arguments):
            scores = score_targets(compute, *arguments, targets)
            return weights @ (scores.losses + 0.01 * (not sure) * scores.log_sums**2), scores.right

        def theirs(x, matrix, bias):
            logits = x @ matrix.T + bias
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
            return weights @ (losses + 0.01 * (not sure) * jax.nn.logsumexp(logits, 1) ** 2), logits.argmax(
                1
            ) == targets

        got, expected = (
            jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(x, matrix, bias)
            for loss in (ours, theirs)
        )
        np.testing.assert_array_equal(got[0][1], expected[0][1])
        np.testing.assert_allclose([got[0][0], ours(x, matrix, bias)[0]], expected[0][0], rtol=tolerance)
        for gradient, wanted in zip(got[1], expected[1], strict=True):
            self.assertLess(np.linalg.norm(gradient - wanted), tolerance * np.linalg.norm(wanted))

    def test_float16_still_learns_from_rivals_too_unlikely_for_it_to_hold(self):
        bias, x, matrix = np.float32([0] + [-18] * 99), np.ones((1, 8), "f"), np.zeros((100, 8), "f")
        to_bias = jax.jit(
            jax.grad(
                lambda bias: score_targets(Compute(jnp.float16), x, matrix, bias, np.int32([0])).losses[0]
            )
        )(bias)
        np.testing.assert_allclose(to_bias, np.exp(-18) * np.array([-99] + [1] * 99), rtol=0.002)

    def test_logits_over_a_huge_vocabulary_are_never_held_at_once(self):
        count, vocabulary = 4_096, 250_002
        weights = [
            jax.ShapeDtypeStruct(s, jnp.float32) for s in [(count, 64), (vocabulary, 64), (vocabulary,)]
        ]

        def loss(*weights):
            return score_targets(EXACT, *weights, jnp.arange(count)).losses.sum()

        program = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*weights).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 4 * count * vocabulary / 3)

    @slow
    def test_electra_learns_and_samples_the_same_in_chunks(self):
        setup = recipes.new_setup("electra", {"tokenizer.kind": "bpe", "tokenizer.size": 285})
        weights, batch = setup.first_weights(), recipes.corrupt(setup.objective, setup.data.batches[0])
        all_logits = f"{batch['targets'].size}x285xf32"

        def lowered():
            def loss(weights):
                terms = setup.objective.terms(setup.model_def.bind(weights), batch, None)
                return terms["generator_loss"].total + terms["detection_loss"].total

            return jax.jit(jax.value_and_grad(loss)).lower(weights)

        whole = lowered()
        with mock.patch.multiple(output_loss, _LARGEST_WHOLE=128, _CHUNK=128):
            chunked = lowered()
        self.assertIn(all_logits, whole.as_text())
        self.assertNotIn(all_logits, chunked.as_text())
        found, exact = (ravel_pytree(each.compile()(weights))[0] for each in (chunked, whole))
        self.assertLess(worst_error((found[0], found[1:]), (exact[0], exact[1:])), 1e-5)


if __name__ == "__main__":
    absltest.main()
