import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.compute import EXACT, Compute
from mlm.models.dropout import Dropout
from mlm.models.model import ModelDef

T5 = Architecture(
    vocab_size=40,
    layers=1,
    decoder_layers=2,
    width=16,
    embedding_width=16,
    heads=2,
    head_width=6,
    ffn_width=24,
    max_length=32,
    relative_positions="buckets",
    relative_buckets=8,
    relative_distance=12,
    embedding_norm=False,
    scale_attention=False,
    norm="rms",
    dropout=0.2,
)
HEADS = {"generate": HeadSpec(outputs=40, tied=True, output_bias=False, input_scale=0.25)}


@functools.cache
def model_def(compute=EXACT):
    return ModelDef.of(T5, HEADS, compute)


def random_weights():
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(name.endswith("scale"), 0.3, shape).astype(np.float32)
        for name, shape in model_def().shapes.items()
    }


@jax.jit
def forced_logits(weights, inputs, input_segments, targets, segments):
    model = model_def().bind(weights)
    encoded = model.encoder(inputs, input_segments)
    hidden = model.decoder(
        targets, model.token_table, encoded, segments=segments, input_segments=input_segments
    )
    return model.logits("generate", hidden)


@functools.partial(jax.jit, static_argnames="compute")
def cached_logits(weights, inputs, input_segments, tokens_SBN, parents_SBN, compute=EXACT):
    model = model_def(compute).bind(weights)

    def step(cache, chosen):
        tokens, parents = chosen
        hidden, cache = model.decoder.step(tokens, model.token_table, cache.branch(parents))
        return cache, model.logits("generate", hidden)

    length, _, continuations = tokens_SBN.shape
    encoded = model.encoder(inputs, input_segments)
    cache = model.decoder.start(encoded, input_segments, length=length, continuations=continuations)
    return jax.lax.scan(step, cache, (tokens_SBN, parents_SBN))[1]


def segments_of(rows, length):
    """[[2, 1], [3]] at length 4 gives [[1, 1, 2, 0], [1, 1, 1, 0]]."""
    numbered = [np.repeat(np.arange(len(sizes)) + 1, sizes) for sizes in rows]
    return np.stack([np.pad(row, (0, length - len(row))) for row in numbered])


class DecoderTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(1)
        self.weights = random_weights()
        self.inputs, self.input_segments = self.rng.integers(40, size=(2, 12)), segments_of([[12], [7]], 12)
        self.targets, self.segments = self.rng.integers(40, size=(2, 16)), segments_of([[16], [16]], 16)

    def logits(self, **changes):
        names = ("inputs", "input_segments", "targets", "segments")
        return np.asarray(
            forced_logits(self.weights, **{name: getattr(self, name) for name in names} | changes)
        )

    def test_a_position_sees_no_later_token(self):
        changed = self.targets.copy()
        changed[:, 9] = (changed[:, 9] + 1) % 40
        differs = (self.logits(targets=changed) != self.logits()).any(axis=-1)
        np.testing.assert_array_equal(differs, [np.arange(16) >= 9] * 2)

    def test_input_padding_is_never_seen(self):
        changed = self.inputs.copy()
        changed[:, 7:] = (changed[:, 7:] + 1) % 40
        differs = (self.logits(inputs=changed) != self.logits()).any(axis=(1, 2))
        np.testing.assert_array_equal(differs, [True, False])

    def test_packed_documents_get_the_logits_that_they_have_alone(self):
        packed = self.logits(
            input_segments=segments_of([[5, 7], [3, 4]], 12), segments=segments_of([[6, 8], [4, 12]], 16)
        )
        alone = self.logits(
            inputs=np.stack([self.inputs[0], np.roll(self.inputs[0], -5)]),
            input_segments=segments_of([[5], [7]], 12),
            targets=np.stack([self.targets[0], np.roll(self.targets[0], -6)]),
            segments=segments_of([[6], [8]], 16),
        )
        np.testing.assert_allclose(packed[0, :14], np.concatenate([alone[0, :6], alone[1, :8]]), atol=1e-5)
        self.assertTrue(np.isfinite(packed).all())

    @parameterized.parameters((1, EXACT, 1e-5), (3, EXACT, 1e-5), (1, Compute(dtype=jnp.bfloat16), 0.1))
    def test_cached_steps_equal_teacher_forcing_however_they_branch(self, continuations, compute, tolerance):
        tokens = self.rng.integers(40, size=(16, 2, continuations))
        parents = self.rng.integers(continuations, size=tokens.shape)
        cached = np.asarray(
            cached_logits(self.weights, self.inputs, self.input_segments, tokens, parents, compute)
        )
        steps, rows = np.arange(16), np.arange(2)[:, None]
        for last in range(continuations):
            path = np.full((2, 16), last)
            for step in range(15, 0, -1):
                path[:, step - 1] = parents[step, [0, 1], path[:, step]]
            forced = self.logits(targets=tokens[steps, rows, path])
            np.testing.assert_allclose(cached[steps, rows, path], forced, atol=tolerance)

    def test_dropout_follows_each_rows_key_and_differs_from_the_encoders(self):
        # With all branches silent, a stack's output is zero just where its embeddings were dropped.
        silent = {name: array * ("kernel" not in name) for name, array in self.weights.items()}
        model = ModelDef.of(dataclasses.replace(T5, decoder_layers=1), HEADS).bind(silent)

        @jax.jit
        def kept(seeds):
            tokens, keys = jnp.zeros((3, 16), int), jax.vmap(jax.random.key)(seeds)
            decoded = model.decoder(tokens, model.token_table, jnp.ones((3, 4, 16)), dropout_keys=keys)
            return decoded != 0, Dropout(keys)(jnp.ones_like(decoded), T5.dropout) != 0

        decoder, encoder = map(np.asarray, kept(np.array([0, 1, 0])))
        np.testing.assert_array_equal(decoder[0], decoder[2])
        self.assertTrue((decoder[0] != decoder[1]).any())
        self.assertAlmostEqual(decoder.mean(), 0.8, delta=0.07)
        self.assertAlmostEqual((encoder == decoder).mean(), 0.8**2 + 0.2**2, delta=0.07)

    def test_one_token_table_serves_both_stacks_and_the_head(self):
        tables = [name for name, shape in model_def().shapes.items() if T5.vocab_size in shape]
        self.assertEqual(tables, ["encoder.embeddings.tokens.embedding"])

    @parameterized.parameters(
        ("relative_positions", "rotary", "buckets"),
        ("norm_place", "post", "pre"),
        ("learned_positions", True, False),
        ("embedding_norm", True, False),
        ("embedding_width", 8, 16),
    )
    def test_options_that_a_decoder_cannot_have_are_refused(self, name, value, cure):
        with self.assertRaisesRegex(UserError, f"decoder_layers=2 needs model.{name}={cure}"):
            dataclasses.replace(T5, **{name: value})


if __name__ == "__main__":
    absltest.main()
