import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from absl.testing import absltest, parameterized

import mlm
from mlm.config.sizes import start_plainly
from mlm.optim.optimizer import adafactor, decays, make_optimizer
from tests import recipes

TABLE = "encoder.embeddings.tokens.embedding"


def unclipped(name, **settings):
    config = mlm.load_config(name)
    start_plainly(config)
    config.optimizer.update(settings, clip=0.0)
    config.start.gain = 1.0
    return config


def descend(optimizer, weights, gradients, rate=1):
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
        config, shapes = unclipped(name, weight_decay=0.5), recipes.setup(name).model_def.shapes
        ones, zeros = ({name: np.full(2, value, np.float32) for name in shapes} for value in (1, 0))
        for weight, array in descend(make_optimizer(config, 2, 0.1), ones, [zeros]).items():
            self.assertAlmostEqual(array[0], 0.95 if len(shapes[weight]) == 2 else 1, places=5, msg=weight)

    @parameterized.parameters("mlm_base", "t5")
    def test_updates_equal_those_of_pytorch(self, name):
        config = unclipped(name)
        weights, *gradients = (random_arrays(["a.kernel"], (130, 140), seed) for seed in range(5))
        theirs = torch.tensor(weights["a.kernel"], requires_grad=True)
        if name == "t5":
            peer = transformers.Adafactor([theirs], lr=0.01, relative_step=False, scale_parameter=True)
        else:
            peer = torch.optim.AdamW([theirs], 0.01, (0.9, 0.98), 1e-6, config.optimizer.weight_decay)
        for gradient in gradients:
            theirs.grad = torch.tensor(gradient["a.kernel"])
            peer.step()
        ours = descend(make_optimizer(config, 2, 0.01), weights, gradients)["a.kernel"]
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5)

    @parameterized.parameters(0.0, 0.1)
    def test_adafactor_has_the_state_and_the_updates_of_optaxs(self, decay):
        weights, *gradients = (random_arrays(["a.kernel", "a.bias"], (130, 140), seed) for seed in range(3))
        weights["a.bias"] *= 0
        ours = adafactor(lambda _: 0.01, unclipped("t5", weight_decay=decay))
        theirs = optax.adafactor(0.01, weight_decay_rate=0.01 * decay or None, weight_decay_mask=decays)
        self.assertEqual(*(jax.tree.structure(each.init(weights)) for each in (ours, theirs)))
        found = (descend(each, weights, gradients) for each in (ours, theirs))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7), *found)

    def test_a_disentangled_table_is_the_generators_plus_a_difference_that_starts_at_zero(self):
        config, leader = unclipped("mlm_base", weight_decay=0.5), f"heads.generator.{TABLE}"
        start, *gradients = (random_arrays([TABLE, leader], (5, 3), seed) for seed in range(5))
        ours = descend(make_optimizer(config, 2, 0.1), dict.fromkeys(start, start[leader]), gradients)
        plain = optax.adamw(1.0, 0.9, 0.98, 1e-6, weight_decay=0.5)
        parts = descend(plain, {leader: start[leader], TABLE: jnp.zeros((5, 3))}, gradients, 0.1)
        np.testing.assert_allclose(ours[leader], parts[leader], atol=1e-6)
        np.testing.assert_allclose(ours[TABLE], parts[leader] + parts[TABLE], atol=1e-6)

    @parameterized.parameters("adamw", "adafactor", "muon")
    def test_a_shipped_one_does_the_same_when_it_is_named_as_a_users_is(self, kind):
        weights, *gradients = (random_arrays(["a.kernel", TABLE], (5, 3), seed) for seed in range(4))
        configs = (unclipped("bert", kind=name) for name in (kind, f"mlm.optim.optimizer:{kind}"))
        short, long = (descend(make_optimizer(config, 2, 0.01), weights, gradients) for config in configs)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), short, long)

    def test_a_function_that_gives_no_transformation_is_refused(self):
        with self.assertRaisesRegex(mlm.UserError, "optimizer.kind=copy:copy must return an optax.Gradient"):
            make_optimizer(unclipped("bert", kind="copy:copy"), 2, 0.1)


if __name__ == "__main__":
    absltest.main()
