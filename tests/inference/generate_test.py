import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.importing import import_model
from mlm.inference import generate
from mlm.inference.generate import Generator
from mlm.models.decoder import Decoder
from mlm.text.tokenizers import TokenizerSettings, train_tokenizer
from tests.marks import needs_module

torch = needs_module("torch")
transformers = needs_module("transformers")

VOCAB = 32
TEXTS = ["a bad cab", "", "dad added a faded bead", "beef", "face a deaf cafe " * 5, "ace", "fed a bee"]
SEEDS = {"v1.0": 9, "v1.1": 1}  # Most random models never choose the end token; these often do.


@functools.cache
def tokenizer():
    return train_tokenizer(TEXTS, TokenizerSettings(kind="wordpiece", size=VOCAB))


@functools.cache
def reference(version):
    special = tokenizer().special
    config = transformers.T5Config(
        vocab_size=VOCAB,
        d_model=16,
        d_kv=6,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=20,
        feed_forward_proj="relu" if version == "v1.0" else "gated-gelu",
        tie_word_embeddings=version == "v1.0",
        pad_token_id=special.pad,
        decoder_start_token_id=special.pad,
        eos_token_id=special.end,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    if version == "v1.1":
        model.lm_head = torch.nn.Linear(config.d_model, VOCAB, bias=False)
    rng = np.random.default_rng(SEEDS[version])
    for name, weight in sorted(model.named_parameters()):
        # Large tables, and norms that flip signs, keep a random model from repeating one token.
        spread = {"shared.weight": 3.0, "lm_head.weight": 0.7}.get(name, 1.0 if "norm" in name else 0.3)
        weight.data.copy_(torch.tensor(rng.normal(0, spread, weight.shape)))
    return model


@functools.cache
def loaded(version):
    with tempfile.TemporaryDirectory() as directory:
        reference(version).save_pretrained(directory)
        tokenizer().export(Path(directory), max_length=512, token_types=False)
        return import_model(directory)


@functools.cache
def generator(version):
    return Generator(loaded(version))


def reference_ids(version, inputs, *, beams, max_tokens, length_penalty=1.0):
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in inputs], True, padding_value=-1)
    penalty = {"length_penalty": length_penalty} if beams > 1 else {}
    found = reference(version).generate(
        padded.clamp(min=0), attention_mask=padded >= 0, num_beams=beams, max_new_tokens=max_tokens, **penalty
    )
    end = tokenizer().special.end
    return [ids[: ids.index(end) + 1] if end in ids else ids for ids in found[:, 1:].tolist()]


def random_inputs(count):
    rng = np.random.default_rng(1)
    return [rng.integers(VOCAB, size=rng.integers(1, 33)).tolist() for _ in range(count)]


class GeneratorTest(parameterized.TestCase):
    @parameterized.product(version=("v1.0", "v1.1"), beams=(1, 3))
    def test_tokens_equal_transformers(self, version, beams):
        inputs, lengths = random_inputs(40), set()  # More than one batch, the last with spare rows.
        for max_tokens, length_penalty in [(32, 1.0), (13, 1.0), (1, 1.0), (20, 0.0), (20, 2.0), (20, -0.5)]:
            options = {"beams": beams, "max_tokens": max_tokens, "length_penalty": length_penalty}
            expected = reference_ids(version, inputs, **options)
            for found, wanted in zip(
                generator(version).generate_ids(inputs, **options), expected, strict=True
            ):
                self.assertEqual(found, wanted, options)
            lengths |= {len(ids) for ids in expected if max_tokens == 32}
        # The comparison means something only if some texts end by themselves and others are cut off.
        self.assertIn(32, lengths)
        self.assertGreater(len(lengths), 4)

    def test_texts_get_an_end_token_and_come_back_decoded_in_order(self):
        texts = TEXTS[:4] * 8
        inputs = [[*tokenizer().encode(text).ids, tokenizer().special.end] for text in texts]
        expected = [tokenizer().decode(ids) for ids in reference_ids("v1.0", inputs, beams=1, max_tokens=9)]
        self.assertGreater(len(set(expected)), 2)
        self.assertEqual(generator("v1.0")(texts, max_tokens=9), expected)

    def test_no_texts_give_no_texts(self):
        self.assertEqual(generator("v1.0")([]), [])

    @parameterized.parameters(1, 3)
    def test_one_program_serves_a_bucket_and_stops_when_all_rows_have_ended(self, beams):
        traces, steps, step = [], [], Decoder.step

        def counted_step(*arguments):
            traces.append(None)
            jax.debug.callback(lambda: steps.append(None))
            return step(*arguments)

        inputs = random_inputs(40)
        outputs = generator("v1.0").generate_ids(inputs, beams=beams, max_tokens=32, length_penalty=0)
        short = sorted(zip(inputs, outputs, strict=True), key=lambda pair: len(pair[1]))[:3]
        inputs, outputs = map(list, zip(*short, strict=True))
        with mock.patch.object(Decoder, "step", counted_step):
            counted = Generator(loaded("v1.0"))
            self.assertEqual(counted.generate_ids(inputs, beams=beams, length_penalty=0), outputs)
            jax.effects_barrier()
            self.assertBetween(len(steps), len(outputs[-1]), len(outputs[-1]) if beams == 1 else 32)
            counted.generate_ids([[5], [6] * 32, [7], [8]], beams=beams, max_tokens=33, length_penalty=0.5)
        self.assertLen(traces, 1)

    def test_batches_hold_every_input_once_and_stay_within_bounds(self):
        inputs = [[1] * length for length in np.random.default_rng(2).integers(1, 2049, size=500)]
        batches = list(generate.padded_batches(inputs, generate.BATCH_POSITIONS, 256))
        self.assertCountEqual([index for indices, _, _ in batches for index in indices], range(500))
        self.assertLessEqual(len({tokens.shape for _, tokens, _ in batches}), 7)
        for indices, tokens, segments in batches:
            self.assertLessEqual(tokens.size + 256 * len(tokens), generate.BATCH_POSITIONS)
            self.assertEqual(segments.sum(), sum(len(inputs[index]) for index in indices))

    @parameterized.parameters(
        ({"beams": 0}, "beams=0 must be a whole number from 1 to 32"),
        ({"beams": 2.0}, "beams=2.0 must be a whole number"),
        ({"max_tokens": 5000}, "max_tokens=5000 must be a whole number from 1 to 1024"),
        ({"length_penalty": float("nan")}, "length_penalty=nan must be a number"),
        ({"length_penalty": "1"}, "length_penalty='1' must be a number"),
        ({"texts": "a bee"}, "list of strings"),
        ({"texts": [None]}, "list of strings"),
        ({"texts": ["a", "a " * 2048]}, "input 2 has 2,049 tokens.* at most 2,048"),
    )
    def test_bad_arguments_are_refused(self, arguments, message):
        with self.assertRaisesRegex(UserError, message):
            generator("v1.0")(**{"texts": ["a bee"]} | arguments)

    def test_a_model_that_cannot_generate_is_refused(self):
        whole = loaded("v1.0")
        encoder = dataclasses.replace(whole.architecture, decoder_layers=0)
        with self.assertRaisesRegex(UserError, "no decoder"):
            Generator(dataclasses.replace(whole, architecture=encoder))
        with self.assertRaisesRegex(UserError, "no trained `generate` head"):
            Generator(dataclasses.replace(whole, heads={}))


if __name__ == "__main__":
    absltest.main()
