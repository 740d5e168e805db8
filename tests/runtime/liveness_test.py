import jax
import jax.numpy as jnp
from absl.testing import absltest

from mlm.runtime.liveness import peak_bytes

ROWS, WIDTH, LAYERS = 4_096, 16, 12


def states_held(function):
    """The peak, in arrays of the size of `function`'s first argument."""
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(ROWS, WIDTH), (WIDTH, WIDTH)])
    return round(peak_bytes(jax.make_jaxpr(function)(*shapes).jaxpr) / (4 * ROWS * WIDTH))


def layer(x, matrix):
    return (x @ matrix @ matrix) @ matrix


def stacked(layer):
    def loss(x, matrix):
        for _ in range(LAYERS):
            x = layer(x, matrix)
        return x.sum()

    return loss


class LivenessTest(absltest.TestCase):
    def test_fused_and_unused_values_take_no_room(self):
        self.assertEqual(states_held(lambda x, matrix: (x @ matrix, (x + 1) * x - 2)[1]), 1)

    def test_a_forward_pass_holds_one_operand_and_one_result(self):
        self.assertEqual(states_held(stacked(layer)), 2)

    def test_a_backward_pass_holds_each_operand_unless_it_is_computed_again(self):
        self.assertAlmostEqual(states_held(jax.grad(stacked(layer), 1)), 3 * LAYERS, delta=2)
        self.assertAlmostEqual(states_held(jax.grad(stacked(jax.checkpoint(layer)), 1)), LAYERS + 2, delta=2)

    def test_a_loop_needs_the_room_of_one_turn(self):
        def looped(x, matrix):
            return jax.lax.scan(lambda x, _: (layer(x, matrix), None), x, length=LAYERS)[0]

        self.assertEqual(states_held(looped), 3)


if __name__ == "__main__":
    absltest.main()
