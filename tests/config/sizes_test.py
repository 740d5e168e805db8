from absl.testing import absltest, parameterized

from mlm.config import SIZES, architecture_of, default_config, flatten, override, resolve
from mlm.config.sizes import DEMONSTRATION
from mlm.errors import UserError


def resolved(size, typed=None):
    config = default_config(size)
    override(config, {"data.train": "text.txt"} | (typed or {}))
    return resolve(config)


class SizesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("tiny", 2, 128), ("mini", 4, 256), ("small", 4, 512), ("base", 12, 768), ("large", 24, 1024)
    )
    def test_a_size_settles_the_shape_and_the_rows(self, size, layers, width):
        config = resolved(size)
        architecture = architecture_of(config, 1_000)
        self.assertEqual((architecture.layers, architecture.width), (layers, width))
        self.assertEqual(architecture.heads * architecture.head_width, width)
        self.assertEqual((config.data.length, config.train.batch), (SIZES[size].length, SIZES[size].batch))
        self.assertEqual(config.train.batch % 8, 0)  # So that eight devices can share it.

    def test_with_no_size_it_is_base_on_real_text_and_tiny_without(self):
        self.assertEqual(resolved("").size, "base")
        demonstration = resolved("", {"data.train": ""})
        self.assertEqual((demonstration.size, demonstration.data.length), ("tiny", DEMONSTRATION.length))

    def test_a_setting_outranks_the_size_and_the_rest_follows_it(self):
        model = resolved("tiny", {"model.width": "384"}).model
        self.assertEqual((model.layers, model.heads, model.ffn_width), (2, 6, 1024))
        self.assertEqual(resolved("tiny", {"model.gated": "false"}).model.ffn_width, 512)

    def test_resolving_copies_and_a_second_time_changes_nothing(self):
        config = default_config("mini")
        once = resolve(config)
        self.assertIsNone(config.model.width)
        self.assertEqual(flatten(resolve(once)), flatten(once))

    def test_a_pretrained_model_sets_the_length_and_a_gentler_rate(self):
        pretrained = architecture_of(resolved("tiny", {"data.length": "64"}), 1_000)
        config = default_config()
        override(config, {"init": "model", "data.train": "text.txt"})
        config = resolve(config, pretrained)
        self.assertEqual(config.data.length, 64)
        self.assertLess(config.train.learning_rate, SIZES["tiny"].learning_rate / 2)

    def test_an_unknown_size_gets_the_nearest(self):
        with self.assertRaisesRegex(UserError, "did you mean small"):
            resolved("smal")


if __name__ == "__main__":
    absltest.main()
