import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from absl.testing import absltest, parameterized

import mlm
from mlm.optim.optimizer import learning_rate, make_optimizer
from tests import recipes

TABLE = "encoder.embeddings.tokens.embedding"


def descend(optimizer, weights, gradients, rate):
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for step in gradients:
        updates, state = update(step, state, weights)
        weights = optax.tree.add_scale(weights, rate, updates)
    return weights


def random_arrays(names, shape, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name in names}


class OptimizerTest(parameterized.TestCase):
    @parameterized.parameters(recipes.NAMES)
    def test_decay_shrinks_matrices_and_moves_no_bias_or_norm(self, name):
        settings, shapes = mlm.load_config(name).optimizer, recipes.setup(name).model_def.shapes
        settings.weight_decay = 0.5
        ones, zeros = ({name: np.full(2, value, np.float32) for name in shapes} for value in (1, 0))
        for weight, array in descend(make_optimizer(settings), ones, [zeros], 0.1).items():
            self.assertAlmostEqual(array[0], 0.95 if len(shapes[weight]) == 2 else 1, places=5, msg=weight)

    @parameterized.parameters("mlm_base", "t5")
    def test_updates_equal_those_of_pytorch(self, name):
        settings = mlm.load_config(name).optimizer
        weights, *gradients = (random_arrays(["a.kernel"], (130, 140), seed) for seed in range(5))
        theirs = torch.tensor(weights["a.kernel"], requires_grad=True)
        if name == "t5":
            peer = transformers.Adafactor([theirs], lr=0.01, relative_step=False, scale_parameter=True)
        else:
            peer = torch.optim.AdamW([theirs], 0.01, (0.9, 0.98), 1e-6, settings.weight_decay)
        for gradient in gradients:
            theirs.grad = torch.tensor(gradient["a.kernel"])
            peer.step()
        ours = descend(make_optimizer(settings), weights, gradients, 0.01)["a.kernel"]
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5)

    def test_a_disentangled_table_is_the_generators_plus_a_difference_that_starts_at_zero(self):
        settings, leader = mlm.default_config().optimizer, f"heads.generator.{TABLE}"
        settings.weight_decay = 0.5
        start, *gradients = (random_arrays([TABLE, leader], (5, 3), seed) for seed in range(5))
        ours = descend(make_optimizer(settings), dict.fromkeys(start, start[leader]), gradients, 0.1)
        plain = optax.adamw(1.0, 0.9, 0.98, 1e-6, weight_decay=0.5)
        parts = descend(plain, {leader: start[leader], TABLE: jnp.zeros((5, 3))}, gradients, 0.1)
        np.testing.assert_allclose(ours[leader], parts[leader], atol=1e-6)
        np.testing.assert_allclose(ours[TABLE], parts[leader] + parts[TABLE], atol=1e-6)

    @parameterized.parameters(
        ("t5", [0, 10_000, 40_000], [1, 1, 0.5]),
        ("modernbert", [2_999, 6_000, 85_000, 88_750], [0.5, 1, 1, 0.5]),
    )
    def test_schedules_have_their_papers_shape(self, name, steps, expected):
        settings = mlm.load_config(name).train
        settings.learning_rate = 1.0
        np.testing.assert_allclose([learning_rate(step, 100_000, settings) for step in steps], expected)


if __name__ == "__main__":
    absltest.main()
