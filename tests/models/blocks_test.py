import dataclasses

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models.architecture import Architecture
from mlm.models.blocks import stack, unstack
from mlm.models.compute import EXACT, Compute
from mlm.models.model import ModelDef
from tests.marks import slow

SMALL = Architecture(
    vocab_size=20,
    layers=4,
    width=8,
    heads=2,
    head_width=4,
    ffn_width=12,
    embedding_width=8,
    max_length=16,
    dropout=0.2,
    attention_dropout=0.2,
    init_std=0.3,
)
RELATIVE = {"relative_buckets": 4, "relative_distance": 8}
KINDS = {
    "local": {"layers": 7, "window": 2, "global_every": 2},
    "convolution": {"convolution_width": 3, "norm_place": "post", "relative_positions": "disentangled"}
    | RELATIVE,
    "decoder": {"layers": 1, "decoder_layers": 2, "relative_positions": "buckets", "embedding_norm": False}
    | RELATIVE,
}
LOOPED = Compute(scan=True, remat=True)
TOKENS = np.random.default_rng(0).integers(0, 20, (2, 16))


def loss_of(model_def):
    def loss(weights):
        model, keys = model_def.bind(weights), jax.random.split(jax.random.key(1), 2)
        hidden = model.encoder(TOKENS, positions=TOKENS[:, :5] % 16, dropout_keys=keys)
        if model.decoder:
            hidden = model.decoder(TOKENS[:, :6], model.token_table, hidden, dropout_keys=keys)
        return (hidden**3).mean()

    return loss


def random_weights(model_def):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in model_def.shapes.items()}


class BlocksTest(parameterized.TestCase):
    @parameterized.parameters(*KINDS)
    @slow
    def test_a_loop_gives_the_loss_and_gradients_of_single_layers_with_the_same_dropout(self, kind):
        architecture = dataclasses.replace(SMALL, **KINDS[kind])
        plain, looped = (ModelDef.of(architecture, {}, compute) for compute in (EXACT, LOOPED))
        self.assertEqual(looped.shapes, plain.shapes)
        self.assertLess(len(looped.stacked_shapes), len(plain.shapes))
        weights = random_weights(plain)
        expected, actual = (jax.jit(jax.value_and_grad(loss_of(each)))(weights) for each in (plain, looped))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), actual, expected)

    def test_each_layer_can_be_taken_from_a_stack(self):
        model_def = ModelDef.of(dataclasses.replace(SMALL, **KINDS["local"]), {}, LOOPED)
        weights = random_weights(model_def)
        stacked = stack(weights, model_def.stacked_shapes)
        np.testing.assert_equal(jax.device_get(unstack(stacked)), weights)
        blocks = model_def.bind(stacked).encoder.blocks
        self.assertEqual([block.attention.window for block in blocks], [0, 2, 0, 2, 0, 2, 0])
        for index, block in enumerate(blocks):
            np.testing.assert_array_equal(
                block.ffn.up.kernel[...], weights[f"encoder.blocks.{index}.ffn.up.kernel"]
            )

    def test_rematerialised_layers_keep_a_small_part_of_their_activations(self):
        def kept_bytes(compute):
            model_def = ModelDef.of(SMALL, {}, compute)
            backward = jax.eval_shape(lambda w: jax.vjp(loss_of(model_def), w)[1], random_weights(model_def))
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(backward))

        self.assertLess(kept_bytes(Compute(remat=True)), kept_bytes(EXACT) / 4)


if __name__ == "__main__":
    absltest.main()
