import dataclasses
import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models import kernels
from mlm.models.compute import EXACT, Compute
from mlm.runtime.mesh import Mesh


def heads(rows, length, width=8):
    """Queries, keys and values."""
    return tuple(np.random.default_rng(0).normal(0, 0.5, (3, rows, length, 2, width)).astype(np.float32))


def documents(length):
    """A row of two documents and padding, and a row that is one document."""
    return np.stack([np.repeat([1, 2, 0], [length // 3, length - length // 3 - 5, 5]), np.ones(length, int)])


def with_gradients(attend):
    def run(*inputs):
        mixed, backward = jax.vjp(attend, *inputs)
        return mixed, *backward(jnp.cos(mixed))

    return jax.jit(run)


def plain(segments, compute=EXACT, window=None):
    visible = kernels.same_document(segments, segments)
    if window:
        index = np.arange(segments.shape[1])
        visible &= abs(index - index[:, None]) <= window
    return functools.partial(kernels.plain_attention, visible=visible, compute=compute)


def shapes_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (variable.aval.shape for variable in equation.outvars)
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from shapes_in(inner)


class AttentionTest(parameterized.TestCase):
    def assert_agree(self, one, other, inputs, tolerance=1e-5):
        for actual, expected in zip(
            with_gradients(one)(*inputs), with_gradients(other)(*inputs), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)

    def test_plain_matches_the_attention_of_jax(self):
        segments, bias = (
            documents(24),
            np.random.default_rng(1).normal(size=(1, 2, 24, 24)).astype(np.float32),
        )
        mask = kernels.same_document(segments, segments)[:, None]
        reference = functools.partial(jax.nn.dot_product_attention, bias=bias, mask=mask, scale=1.0)
        self.assert_agree(functools.partial(plain(segments), bias=bias), reference, heads(2, 24))

    def test_dropping_weights_does_not_renormalise_the_rest(self):
        attend, inputs = plain(documents(24)), heads(2, 24)
        halved = jax.jit(functools.partial(attend, drop=lambda weights: weights / 2))(*inputs)
        np.testing.assert_allclose(2 * halved, jax.jit(attend)(*inputs), atol=1e-6)

    def test_bfloat16_is_close_to_float32_and_finite_on_rows_of_padding(self):
        segments = documents(24) * np.array([[1], [0]])
        self.assert_agree(plain(segments, Compute(jnp.bfloat16)), plain(segments), heads(2, 24), 0.02)

    @parameterized.parameters((12, 4), (32, 4), (37, 5))
    def test_local_equals_masked_plain(self, length, window):
        segments = documents(length)
        local = functools.partial(kernels.local_attention, segments=segments, window=window, compute=EXACT)
        self.assert_agree(local, plain(segments, window=window), heads(2, length))

    def test_local_holds_nothing_of_length_squared_size(self):
        length = 2_048
        local = functools.partial(
            kernels.local_attention, segments=documents(length), window=16, compute=EXACT
        )
        program = jax.make_jaxpr(with_gradients(local))(*heads(2, length))
        sizes = [np.prod(shape) for shape in shapes_in(program.jaxpr)]
        self.assertEqual(
            max(sizes), 2 * 2 * length * 3 * 16
        )  # Rows, heads, queries and three blocks of keys.

    @parameterized.parameters("pallas", "splash")
    def test_fused_matches_plain_within_documents(self, kernel):
        segments, compute = documents(128), dataclasses.replace(EXACT, attention=kernel, interpret=True)
        fused = functools.partial(kernels.fused_attention, segments=jnp.asarray(segments), compute=compute)
        self.assert_agree(fused, plain(segments), heads(2, 128, width=64))

    @parameterized.parameters(("pallas", "cuda", "triton"), ("splash", "tpu", "tpu_custom_call"))
    def test_fused_lowers_for_its_accelerator_on_a_mesh(self, kernel, platform, call):
        compute = Compute(jnp.bfloat16, jnp.bfloat16, kernel)
        inputs = [jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16)] * 3
        fused = functools.partial(
            kernels.fused_attention, segments=jnp.asarray(documents(256)), compute=compute
        )
        with Mesh(jax.devices()[:1]).active():
            program = with_gradients(fused).trace(*inputs).lower(lowering_platforms=(platform,))
        self.assertGreaterEqual(program.as_text().count(call), 2)  # Forward and backward.


if __name__ == "__main__":
    absltest.main()
