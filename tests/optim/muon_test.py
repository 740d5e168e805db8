import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import mlm
from mlm.config import override, resolve
from mlm.models.compute import Compute
from mlm.optim.muon import RATE_FACTOR, orthogonalised
from mlm.optim.optimizer import make_optimizer
from tests import recipes
from tests.optim.optimizer_test import TABLE, descend, unclipped

SHAPES = {"a.kernel": (12, 20), "b.kernel": (20, 12), "c.kernel": (12, 12), "c.bias": (12,), TABLE: (30, 12)}


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


class MuonTest(parameterized.TestCase):
    def test_matrices_move_as_under_optaxs_muon_and_the_rest_as_under_adamw(self):
        config = unclipped("mlm_base")
        settings = config.optimizer
        weights, *gradients = map(random_arrays, range(5))
        by_adamw = descend(make_optimizer(config, 2, 0.01), weights, gradients)
        settings.kind = "muon"
        ours = descend(make_optimizer(config, 2, 0.01), weights, gradients)
        for name in ("c.bias", TABLE):
            np.testing.assert_allclose(ours[name], by_adamw[name], atol=1e-6)

        # Optax corrects the momentum's bias, so Nesterov's form comes from its plain trace.
        theirs = optax.chain(
            optax.trace(settings.momentum, nesterov=True),
            optax.contrib.muon(RATE_FACTOR, beta=0.0, nesterov=False, weight_decay=settings.weight_decay),
        )
        by_muon = descend(theirs, weights, gradients, 0.01)
        for name in ("a.kernel", "b.kernel", "c.kernel"):
            np.testing.assert_allclose(ours[name], by_muon[name], atol=1e-4)

    @parameterized.parameters(jnp.float32, jnp.bfloat16, jnp.float16)
    def test_singular_values_end_near_one_at_any_scale_and_zeros_stay(self, dtype):
        matrix = random_arrays(0)["b.kernel"]
        matrices = {"small": 1e-7 * matrix, "large": 1e6 * matrix.T, "zeros": 0 * matrix}
        found = jax.jit(lambda x: orthogonalised(x, 5, Compute(dtype)))(matrices)
        np.testing.assert_array_equal(found["zeros"], matrices["zeros"])
        for name in ("small", "large"):
            np.testing.assert_allclose(np.linalg.svd(found[name], compute_uv=False), 0.95, atol=0.3)

    @parameterized.parameters(
        ({}, "muon"),
        ({"init": "model", "data.train": "text"}, "adamw"),
        ({"objective": "classify"}, "adamw"),
        ({"init": "model", "data.train": "text", "optimizer.kind": "muon"}, "muon"),
    )
    def test_it_is_the_default_only_for_a_new_encoder(self, changes, kind):
        override(config := mlm.load_config("mlm_base"), changes)
        pretrained = recipes.setup("bert").start.architecture if config.init else None
        self.assertEqual(resolve(config, pretrained).optimizer.kind, kind)


if __name__ == "__main__":
    absltest.main()
