import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models import kernels
from mlm.models.architecture import Architecture, masked_lm_head
from mlm.models.compute import EXACT, Compute
from mlm.models.model import ModelDef
from tests.marks import slow

ON_CPUS = Compute(jnp.bfloat16, jnp.float32, for_cpu=True)
ON_ACCELERATORS = Compute(jnp.bfloat16, jnp.bfloat16)
FLOAT16 = Compute(jnp.float16)

PRODUCTS = (
    ("ni,io->no", (40, 16), (16, 24)),
    ("nd,vd->nv", (24, 8), (200, 8)),
    ("ni,io->no", (1, 16), (16, 1)),
    ("...thk,...lhk->...htl", (2, 9, 3, 8), (2, 12, 3, 8)),
    ("...htl,...lhk->...thk", (2, 4, 3, 9, 12), (2, 4, 12, 3, 8)),
    ("blhk,rhk->bhlr", (2, 9, 3, 8), (18, 3, 8)),
)


def whole_numbers(shape, seed=0):
    """Small enough that bfloat16 holds them exactly."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def with_gradients(compute, axes):
    def run(left, right):
        product, backward = jax.vjp(lambda *operands: compute.einsum(axes, *operands), left, right)
        return product, *backward(jnp.asarray(whole_numbers(product.shape, seed=2), product.dtype))

    return run


class EinsumTest(parameterized.TestCase):
    def assert_all_equal(self, actual, expected):
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(one, other)

    @parameterized.product(product=PRODUCTS, compute=(ON_CPUS, ON_ACCELERATORS, FLOAT16))
    def test_narrow_product_and_its_gradients_match_autodiff(self, product, compute):
        axes, left, right = product
        operands = whole_numbers(left), whole_numbers(right, seed=1)
        actual = jax.jit(with_gradients(compute, axes))(*operands)
        self.assert_all_equal(actual, jax.jit(with_gradients(EXACT, axes))(*operands))
        self.assertEqual([x.dtype for x in actual], [compute.result, jnp.float32, jnp.float32])

    @parameterized.parameters((0, None), (None, 0), (0, 0))
    def test_works_under_vmap(self, *mapped):
        operands = [
            whole_numbers(shape if axis is None else (3, *shape))
            for shape, axis in zip([(40, 16), (16, 24)], mapped, strict=True)
        ]
        actual, expected = (
            jax.jit(jax.vmap(with_gradients(compute, "ni,io->no"), mapped))(*operands)
            for compute in (ON_CPUS, EXACT)
        )
        self.assert_all_equal(actual, expected)

    @parameterized.parameters((1e9, 1, 1), (1, 1e-9, 1), (1, 1, 1e-20), (1e6, 1e6, 1e9), (1, 1, 0))
    def test_float16_keeps_its_digits_far_outside_its_range(self, *sizes):
        shapes, random = [(40, 16), (16, 24), (40, 24)], np.random.default_rng(0)
        operands = [
            random.normal(0, size, shape).astype("f") for size, shape in zip(sizes, shapes, strict=True)
        ]

        def run(compute, left, right, gradient):
            product, backward = jax.vjp(lambda *both: compute.einsum("ni,io->no", *both), left, right)
            return product, *backward(gradient)

        # Not compiled as a whole, so that the compiler cannot skip a rounding.
        for actual, expected in zip(run(FLOAT16, *operands), run(EXACT, *operands), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max(), equal_nan=False)

    @parameterized.parameters(np.inf, np.nan)
    def test_float16_hides_no_value_that_is_not_finite(self, bad):
        left = whole_numbers((40, 16))
        left[3, 4] = bad
        self.assertFalse(np.isfinite(FLOAT16.einsum("ni,io->no", left, whole_numbers((16, 24)))[3]).any())

    def test_a_product_as_wide_as_a_vocabulary_is_right_on_cpus(self):
        left, right = whole_numbers((512, 8)), whole_numbers((8_192, 8), seed=1)
        product = jax.jit(lambda *both: ON_CPUS.einsum("nd,vd->nv", *both))(left, right)
        np.testing.assert_array_equal(product, left @ right.T)

    def test_no_backward_product_is_widened(self):
        operands = whole_numbers((40, 16)), whole_numbers((16, 24))
        program = jax.jit(with_gradients(ON_CPUS, "ni,io->no")).lower(*operands).as_text()
        products = [line for line in program.splitlines() if "dot_general" in line]
        self.assertLen(products, 3)
        for line in products:
            self.assertRegex(line, r"bf16>, tensor<\w+bf16>\) -> tensor<\w+f32>")

    def test_accelerators_are_left_to_choose_their_own_layouts(self):
        operands = whole_numbers((40, 16)), whole_numbers((16, 24))
        program = jax.jit(with_gradients(ON_ACCELERATORS, "ni,io->no")).lower(*operands).as_text()
        self.assertNotIn("optimization_barrier", program)


class ModelTest(parameterized.TestCase):
    def error(self, compute, options, *, loss_size=1.0, ffn_size=1.0):
        """Of the gradients against float32's, on a batch with a row of padding."""
        widths = {"width": 32, "head_width": 16, "ffn_width": 48, "embedding_width": 32}
        architecture = Architecture(vocab_size=200, layers=1, heads=2, max_length=16, **widths, **options)
        heads, random = {"masked_lm": masked_lm_head(architecture)}, np.random.default_rng(0)
        segments = np.array([[1] * 9 + [2] * 4 + [0] * 3, [0] * 16])
        tokens = random.integers(200, size=segments.shape)
        exact, narrow = (ModelDef.of(architecture, heads, each) for each in (EXACT, compute))
        weights = {
            name: random.normal(0, 0.3 * (ffn_size if ".ffn." in name else 1), shape).astype("f")
            for name, shape in exact.shapes.items()
        }

        def gradients(model_def):
            def loss(weights):
                model = model_def.bind(weights)
                return (
                    loss_size
                    * model.score("masked_lm", model.encoder(tokens, segments), tokens).losses.mean()
                )

            gradient = jax.jit(jax.grad(loss), compiler_options={"xla_allow_excess_precision": False})
            return np.concatenate([np.ravel(x) for x in gradient(weights).values()], dtype=float)

        expected = gradients(exact)
        return np.linalg.norm(gradients(narrow) - expected) / np.linalg.norm(expected)

    @parameterized.parameters(
        {"relative_positions": "rotary"}, {"relative_positions": "disentangled", "relative_distance": 8}
    )
    def test_bfloat16_gradients_are_close_to_float32_and_finite_on_rows_of_padding(self, **options):
        self.assertBetween(self.error(ON_CPUS, options), 1e-5, 0.03)

    @parameterized.parameters(
        {"relative_positions": "rotary", "norm_place": "pre", "norm": "rms"},
        {"norm_place": "post", "norm_bias": True},
    )
    def test_a_cpus_own_backward_passes_give_the_gradients_of_autodiff(self, **options):
        self.assertLess(self.error(Compute(for_cpu=True), options), 1e-5)

    def test_a_cpu_attends_row_by_row_only_outside_training(self):
        random = np.random.default_rng(0)
        vectors = random.normal(size=(3, 2, 256, 8, 4)).astype("f")
        segments = 1 + np.cumsum(random.random((2, 256)) < 0.02, axis=1)

        def loss(compute):
            return lambda vectors: jnp.sin(kernels.attend(*vectors, segments, compute))

        def gradient(compute):
            return jax.grad(lambda vectors: loss(compute)(vectors).sum())

        for function, loops in ((loss, True), (gradient, False)):
            ours = jax.jit(function(Compute(for_cpu=True)))
            self.assertEqual("stablehlo.while" in ours.lower(vectors).as_text(), loops)
            np.testing.assert_allclose(ours(vectors), jax.jit(function(EXACT))(vectors), atol=1e-5)

    @parameterized.parameters({"loss_size": 1e-12}, {"ffn_size": 1e3})
    @slow
    def test_float16_gradients_are_close_when_tiny_or_when_activations_pass_a_million(self, **sizes):
        self.assertBetween(self.error(FLOAT16, {}, **sizes), 1e-5, 0.003)


if __name__ == "__main__":
    absltest.main()
