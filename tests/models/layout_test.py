import math

import jax
from absl.testing import absltest, parameterized

import mlm
from mlm.config import architecture_of, resolve
from mlm.models.architecture import masked_lm_head
from mlm.models.layout import Layout
from mlm.models.model import ModelDef

MIXED = Layout(2, 2, 2)


class LayoutTest(parameterized.TestCase):
    @parameterized.product(name=("bert", "t5"), layout=(Layout(1, 8, 1), Layout(1, 2, 4)))
    def test_a_device_stores_an_eighth_of_a_model_whose_vocabulary_does_not_divide(self, name, layout):
        config = mlm.load_config(name)
        config.model.layers = 2
        architecture = architecture_of(resolve(config), 30_522, 0)
        shapes = ModelDef.of(architecture, {"masked_lm": masked_lm_head(architecture, tied=False)}).shapes
        stored = sum(layout.share(name, shape) for name, shape in shapes.items())
        self.assertBetween(stored / sum(map(math.prod, shapes.values())), 1 / 8, 1 / 7.3)

    @parameterized.parameters(
        ("decoder.blocks.0.cross_attention.key.kernel", (8, 8), jax.P("shards", "tensor")),
        ("heads.generator.encoder.blocks.1:3:1.ffn.down.kernel", (2, 8, 8), jax.P(None, "tensor", "shards")),
        ("encoder.blocks.1:3:1.ffn.up.bias", (2, 8), jax.P(None, "tensor")),
        ("encoder.blocks.1:3:1.ffn.up.kernel", (2, 8), jax.P()),  # One of Adafactor's factors.
        ("encoder.blocks.0.ffn_norm.scale", (8,), jax.P()),
        ("heads.classify.output.embedding", (2, 8), jax.P(None, "shards")),
        ("heads.mine.odd.kernel", (8, 3), jax.P("shards", None)),
        ("heads.mine.odd.kernel", (3, 3), jax.P()),
    )
    def test_a_weight_is_cut_by_its_role(self, name, shape, expected):
        self.assertEqual(MIXED.stored(name, shape), expected)


if __name__ == "__main__":
    absltest.main()
