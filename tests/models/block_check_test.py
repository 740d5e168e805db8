import dataclasses

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.compute import EXACT, Compute
from mlm.models.model import ModelDef
from tests.models import custom_blocks
from tests.models.custom_blocks import named

SMALL = Architecture(
    vocab_size=32, layers=2, width=8, heads=2, head_width=4, ffn_width=12, embedding_width=8, max_length=16
)
TOKENS = np.arange(32).reshape(2, 16)


def define(block, heads=None, compute=EXACT, **options):
    return ModelDef.of(dataclasses.replace(SMALL, block=block, **options), heads or {}, compute)


def states(model_def, weights):
    keys = jax.random.split(jax.random.key(1), 2)

    @jax.jit
    def encode(weights):
        return model_def.bind(weights).encoder(TOKENS, positions=TOKENS[:, :3] % 16, dropout_keys=keys)

    return encode(weights)


class BlockCheckTest(parameterized.TestCase):
    @parameterized.parameters(
        ("SeesNeighbours", "see other documents"),
        ("SeesOtherRows", "see other documents"),
        ("SeesPadding", "see padding"),
        ("CountsInRows", "where it lies in its row"),
        ("NotFinite", "not finite"),
        ("Pools", "its input's shape"),
        ("KeepsState", "holds norm.mean"),
        ("named", "subclass of flax.nnx.Module"),
        ("Missing", "cannot be imported"),
    )
    def test_a_faulty_block_is_refused_even_behind_a_gate_of_zero_in_one_layer(self, block, message):
        with self.assertRaisesRegex(UserError, f"model.block=.*{block} .*{message}"):
            define(named(block))

    def test_a_fault_in_the_users_code_is_raised_as_it_is(self):
        with self.assertRaises(ZeroDivisionError):
            define(named("Crashes"))

    def test_the_mask_decoder_is_refused(self):
        with self.assertRaisesRegex(UserError, "heads.mask_decoder=false"):
            define(named("Mixer"), {"mask_decoder": HeadSpec(kind="mask_decoder", outputs=0, positions=16)})

    def test_a_class_that_is_defined_again_is_checked_again(self):
        self.addCleanup(delattr, custom_blocks, "Edited")
        custom_blocks.Edited = custom_blocks.Mixer
        define(named("Edited"))
        custom_blocks.Edited = custom_blocks.SeesPadding
        with self.assertRaisesRegex(UserError, "see padding"):
            define(named("Edited"))

    @parameterized.parameters({"window": 2}, {"relative_positions": "disentangled", "relative_distance": 6})
    def test_the_shipped_block_passes_and_computes_the_same_as_a_users(self, **options):
        shipped, own = define("transformer", **options), define("mlm.models.encoder:Block", **options)
        weights = shipped.initialise(jax.random.key(0))
        np.testing.assert_allclose(states(own, weights), states(shipped, weights), atol=1e-5)

    def test_scan_finds_the_period_of_layers_that_alternate(self):
        options = {"layers": 6, "dropout": 0.1}
        plain = define(named("Awkward"), **options)
        looped = define(named("Awkward"), compute=Compute(scan=True, remat=True), **options)
        self.assertContainsSubset(
            {"encoder.blocks.1:5:2.gain", "encoder.blocks.2:5:2.gain"}, looped.stacked_shapes
        )
        weights = plain.initialise(jax.random.key(0))
        np.testing.assert_allclose(states(looped, weights), states(plain, weights), atol=1e-5)


if __name__ == "__main__":
    absltest.main()
