"""Whole encoders, on the paths that accelerators and long rows take."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.models.model import ModelDef
from mlm.runtime.choices import worst_error
from tests.h100 import lowering_for
from tests.marks import slow

SMALL = Architecture(
    vocab_size=50,
    layers=2,
    width=16,
    heads=1,
    head_width=16,
    ffn_width=16,
    embedding_width=16,
    max_length=128,
)
LONG = 8_192
RELATIVE = {"relative_buckets": 8, "relative_distance": 32}


def gradients(model_def, weights, tokens, segments, at):
    def loss(weights):
        keys = jax.random.split(jax.random.key(0), len(tokens))
        return jnp.sin(
            model_def.bind(weights).encoder(tokens, segments, positions=at, dropout_keys=keys)
        ).sum()

    return jax.grad(loss)(weights)


def long_row_gradients(architecture, compute):
    """Traced for one row, with three tenths of its positions chosen."""
    model_def = ModelDef.of(architecture, {}, compute)
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in model_def.shapes.items()}
    row, at = (jax.ShapeDtypeStruct((1, length), jnp.int32) for length in (LONG, LONG * 3 // 10))
    return jax.jit(functools.partial(gradients, model_def)).trace(weights, row, row, at)


class ModelTest(parameterized.TestCase):
    @parameterized.parameters(
        ("pallas", {"window": 9, "attention_dropout": 0.2}),
        ("pallas", RELATIVE | {"relative_positions": "disentangled", "attention_dropout": 0.2}),
        ("cudnn", RELATIVE | {"relative_positions": "buckets"}),
        ("splash", {"window": 9}),
    )
    @slow
    def test_fused_layers_give_the_plain_gradients(self, kernel, options):
        architecture, random = dataclasses.replace(SMALL, **options), np.random.default_rng(0)
        plain = ModelDef.of(architecture, {})
        fused = ModelDef.of(architecture, {}, Compute(attention=kernel, interpret=True))
        weights = {name: random.normal(0, 0.3, shape).astype("f") for name, shape in plain.shapes.items()}
        batch = (
            random.integers(50, size=(1, 100)),
            np.repeat([1, 2, 0], [30, 60, 10])[None],
            np.int32([[3, 70]]),
        )
        results = (jax.jit(functools.partial(gradients, each))(weights, *batch) for each in (fused, plain))
        self.assertLess(worst_error(*results), 1e-4)


class LongRowTest(parameterized.TestCase):
    @parameterized.parameters(
        ({}, EXACT),
        ({"window": 64, "attention_dropout": 0.1}, Compute(jnp.float16)),
        ({"window": 4_096}, EXACT),
    )
    @slow
    def test_the_plain_path_needs_less_than_a_byte_for_each_pair_of_tokens(self, options, compute):
        program = long_row_gradients(dataclasses.replace(SMALL, **options), compute).lower().compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, LONG**2)

    @parameterized.parameters(("pallas", "cuda"), ("splash", "tpu"), ("plain", "cuda"))
    @slow
    def test_no_array_grows_with_the_square_of_the_length(self, attention, platform):
        architecture = dataclasses.replace(SMALL, head_width=64, window=64)
        with lowering_for(platform):
            traced = long_row_gradients(architecture, Compute(jnp.bfloat16, jnp.bfloat16, attention))
            program = traced.lower(lowering_platforms=(platform,)).as_text()
        shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", program))
        self.assertBetween(max(math.prod(map(int, shape.split("x"))) for shape in shapes), LONG, 256 * LONG)


if __name__ == "__main__":
    absltest.main()
