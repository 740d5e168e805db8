import signal

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.models.blocks import members, stack, unstack
from mlm.optim.optimizer import make_optimizer, unstacked
from tests import recipes, toy_run
from tests.marks import slow
from tests.optim.optimizer_test import unclipped

SHAPES = {
    "blocks.0.up.kernel": (4, 3),
    "blocks.1:3:1.up.kernel": (2, 130, 140),
    "blocks.1:3:1.up.bias": (2, 140),
}
SCANNED = {"compute.scan": True, "model.layers": 4}


def random_layers(seed):
    """Each on its own scale, so that a mean over a whole stack would show."""
    rng, apart = (
        np.random.default_rng(seed),
        unstack({name: np.zeros(shape) for name, shape in SHAPES.items()}),
    )
    return {name: rng.normal(0, rng.uniform(0.1, 3), x.shape).astype(np.float32) for name, x in apart.items()}


def second_update(optimizer, weights, *gradients):
    @jax.jit
    def run(weights, first, second):
        return optimizer.update(second, optimizer.update(first, optimizer.init(weights), weights)[1], weights)

    return run(weights, *gradients)


class StackedTest(parameterized.TestCase):
    @parameterized.parameters("mlm_base", "t5")
    def test_a_stack_is_updated_as_its_layers_would_be(self, name):
        optimizer, apart = make_optimizer(unclipped(name), 3, 1.0), [random_layers(n) for n in range(3)]
        stacked = second_update(optimizer, *(stack(each, SHAPES) for each in apart))
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6),
            unstacked(stacked),
            second_update(optimizer, *apart),
        )

    @parameterized.parameters("bert", "deberta_v3", "t5")
    def test_decay_shrinks_stacked_matrices_and_moves_no_stacked_bias_or_norm(self, name):
        setup = recipes.new_setup(name, SCANNED)
        setup.config.optimizer.weight_decay, setup.config.start.gain = 0.5, 1.0
        optimizer, model_def = make_optimizer(setup.config, 4, 1.0), setup.model_def
        ones = {name: np.ones((len(members(name)), 2), np.float32) for name in model_def.stacked_shapes}
        updates, _ = optimizer.update(jax.tree.map(np.zeros_like, ones), optimizer.init(ones), ones)
        self.assertIn("encoder.blocks.1:3:1.ffn_norm.scale", updates)
        for weight, update in unstack(updates).items():
            is_matrix = len(model_def.shapes[weight]) == 2
            np.testing.assert_allclose(update, -0.5 * is_matrix, err_msg=weight)

    @parameterized.parameters(("deberta_v3", 1.02), ("t5", 1.02), ("modernbert", 1.5))
    @slow
    def test_the_step_is_about_as_long_with_24_layers_as_with_4(self, name, growth):
        """ModernBERT's has six blocks in place of four: the first, a loop of three, a spare, and the last."""

        sizes = SCANNED | {"generator.depth_share": 1, "train.micro_batch": 8}

        def operations(layers):
            setup = recipes.new_setup(name, sizes | {"model.layers": layers})
            with setup.mesh.active():
                return str(setup.step().trace(setup.data.batches[0]).jaxpr).count(" = ")

        self.assertLess(operations(24), growth * operations(4))

    @slow
    def test_a_run_that_was_stopped_with_scanning_resumes_without(self):
        settings, workdir = SCANNED | {"train.steps": 4, "log.every": 1}, toy_run.scratch()
        with toy_run.signalled(signal.SIGINT, during=2):
            toy_run.train(workdir, settings)
        self.assertEqual(toy_run.saved(workdir), [2])
        self.assertEqual(toy_run.train(workdir, settings | {"compute.scan": False}).status, 0)
        self.assertEqual(toy_run.train(unbroken := toy_run.scratch(), settings).status, 0)
        resumed, expected = (mlm.load(each).loaded.weights for each in (workdir, unbroken))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), resumed, expected)


if __name__ == "__main__":
    absltest.main()
