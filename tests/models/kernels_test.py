import dataclasses
import functools
from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models import kernels
from mlm.models.compute import EXACT, Compute
from mlm.models.dropout import Dropout
from mlm.models.layers import select
from mlm.runtime.mesh import Mesh
from tests.h100 import lowering_for
from tests.marks import slow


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


def dropout(rows=2, heads=2, rate=0.3):
    return Dropout(jax.random.split(jax.random.key(0), rows)).for_attention(rate, heads)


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

    @parameterized.parameters((0, False), (9, False), (9, True))
    @mock.patch.multiple(kernels, LONGEST_WHOLE=16, QUERY_BLOCK=8)
    def test_blocks_of_queries_equal_the_whole(self, window, chosen):
        segments, positions = (
            documents(37),
            np.random.default_rng(0).integers(37, size=(2, 19)) if chosen else None,
        )

        def blocked(query, key, value):
            return kernels.document_attention(
                select(query, positions), key, value, segments, EXACT, positions=positions, window=window
            )

        self.assert_agree(
            blocked, lambda *x: select(plain(segments, window=window)(*x), positions), heads(2, 37)
        )

    @mock.patch.multiple(kernels, LONGEST_WHOLE=16, QUERY_BLOCK=8)
    def test_each_block_drops_its_own_weights_and_the_same_on_the_way_back(self):
        def attend(value):  # Even weights and one-hot values make the result the mask itself.
            drop = dropout(rows=1, heads=1, rate=0.5)
            return kernels.document_attention(0 * value, 0 * value, value, np.ones((1, 32)), EXACT, drop=drop)

        weights, to_value = with_gradients(attend)(np.eye(32, dtype=np.float32)[None, :, None])
        weights = np.asarray(weights[0, :, 0])
        self.assertAlmostEqual((weights == 0).mean(), 0.5, delta=0.05)
        self.assertLen(np.unique(weights, axis=0), 32)
        np.testing.assert_allclose(to_value[0, :, 0], weights.T @ np.cos(weights), atol=1e-5)

    def assert_fused_matches_plain(self, kernel, segments, window, width):
        compute = dataclasses.replace(EXACT, attention=kernel, interpret=True)
        fused = functools.partial(kernels.fused_attention, segments=segments, compute=compute, window=window)
        self.assert_agree(fused, plain(segments, window=window), heads(*segments.shape, width))

    def assert_path_matches_plain(self, path, segments, window=0, drop=None, bias_rows=0, positions=None):
        """`drop` is applied to the whole matrix of weights for the reference, and the bias has a gradient."""
        (rows, length), places = segments.shape, np.arange(segments.shape[1])
        compute = Compute(attention=path, interpret=True)
        bias = [np.random.default_rng(1).normal(size=(bias_rows, 2, length, length)).astype("f")] * bool(
            bias_rows
        )

        def ours(query, key, value, bias=None):
            query = select(query, positions)
            return kernels.attend(
                query, key, value, segments, compute, positions=positions, window=window, bias=bias, drop=drop
            )

        def reference(query, key, value, bias=None):
            whole = drop and functools.partial(drop, queries=places, keys=places)
            return select(plain(segments, window=window)(query, key, value, bias=bias, drop=whole), positions)

        self.assert_agree(ours, reference, [*heads(rows, length), *bias])

    @parameterized.parameters((0, False), (5, False), (0, True))
    @mock.patch.multiple(kernels, LONGEST_WHOLE=16, QUERY_BLOCK=8)
    def test_blocks_local_layers_and_chosen_queries_drop_the_same_weights(self, window, chosen):
        positions = np.random.default_rng(0).integers(37, size=(2, 19)) if chosen else None
        self.assert_path_matches_plain("plain", documents(37), window, dropout(), positions=positions)

    @parameterized.parameters((0, 0), (20, 0), (0, 1), (0, 2))
    def test_our_kernel_drops_what_plain_attention_drops_forward_and_backward(self, window, bias_rows):
        """The first row's documents leave tiles unvisited, in which the bias's gradient must still be set."""
        segments = np.stack([np.repeat([1, 2, 3, 0], [64, 70, 60, 6]), np.ones(200, int)])
        self.assert_path_matches_plain("pallas", segments, window, dropout(), bias_rows)

    @parameterized.parameters((20, 0), (0, 1), (0, 2))
    def test_the_call_to_cudnn_means_what_plain_attention_computes(self, window, bias_rows):
        self.assert_path_matches_plain("cudnn", documents(100), window, bias_rows=bias_rows)

    @parameterized.parameters("pallas", "splash")
    def test_fused_matches_plain_within_documents_and_windows_at_any_length(self, kernel):
        self.assert_fused_matches_plain(kernel, documents(150), window=20, width=24)

    @parameterized.product(kernel=["pallas", "splash"], case=[(128, 0), (600, 0), (600, 64), (600, 130)])
    @slow
    def test_fused_matches_plain_over_many_blocks(self, kernel, case):
        """At 600, splash has a backward kernel for queries too. One row has holes, as a user's mask may."""
        (length, window), random = case, np.random.default_rng(0)
        packed = 1 + np.cumsum(random.random(length) < 0.02)
        with_holes = np.repeat([0, 1, 0, 1, 0], np.diff(np.linspace(0, length, 6, dtype=int)))
        self.assert_fused_matches_plain(kernel, np.stack([packed, with_holes]), window, width=64)

    @parameterized.parameters(("pallas", "cuda", "triton"), ("splash", "tpu", "tpu_custom_call"))
    def test_fused_lowers_for_its_accelerator_on_a_mesh(self, kernel, platform, call):
        compute = Compute(jnp.bfloat16, jnp.bfloat16, kernel)
        inputs = [jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16)] * 3
        fused = functools.partial(
            kernels.fused_attention, segments=jnp.asarray(documents(256)), compute=compute
        )
        with Mesh(jax.devices()[:1]).active(), lowering_for(platform):
            program = with_gradients(fused).trace(*inputs).lower(lowering_platforms=(platform,))
        self.assertGreaterEqual(program.as_text().count(call), 2)  # Forward and backward.


if __name__ == "__main__":
    absltest.main()
