import jax
import numpy as np
from absl.testing import absltest
from flax import nnx

from mlm.models.model import Model, ModelDef, weights_of
from tests.models.blocks_test import LOOPED, SMALL


class BlueprintTest(absltest.TestCase):
    def test_new_weights_are_the_modules_own_whichever_are_asked_for_and_however_layers_run(self):
        key, name = jax.random.key(3), "encoder.blocks.2.ffn.up.kernel"
        expected = weights_of(Model(SMALL, {}, rngs=nnx.Rngs(key)))
        model_def = ModelDef.of(SMALL, {}, LOOPED)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), model_def.initialise(key), expected
        )
        one = model_def.initialise(key, {name: expected[name].sharding})
        self.assertEqual(list(one), [name])
        np.testing.assert_allclose(one[name], expected[name], rtol=1e-6)


if __name__ == "__main__":
    absltest.main()
