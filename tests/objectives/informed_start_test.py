import dataclasses

import jax
import numpy as np
import scipy.sparse
from absl.testing import absltest, parameterized

from mlm.models.attention import Context
from mlm.models.dropout import Dropout
from mlm.models.model import TOKEN_TABLE, ModelDef
from mlm.objectives.informed_start import informed_weights
from mlm.objectives.local_attention import local_attention_biases
from mlm.objectives.token_vectors import count_neighbours, token_vectors
from mlm.optim.optimizer import rate_factors
from mlm.training.experiment import Experiment
from tests import recipes, toy_run


def vectors_of(counts, width):
    return token_vectors(scipy.sparse.csr_array(counts.astype(np.float32)), width, np.random.default_rng(0))


class TokenVectorsTest(parameterized.TestCase):
    def test_neighbours_are_counted_within_documents_and_not_in_padding(self):
        rows = {
            "tokens": np.array([[1, 2, 1, 2, 3, 1, 0, 0]]),
            "segments": np.array([[1, 1, 1, 1, 2, 2, 0, 0]]),
        }
        counts = count_neighbours([rows, rows], 4).todok()
        self.assertEqual(dict(counts), {(1, 2): 4, (2, 1): 2, (3, 1): 2})

    def test_cosines_equal_those_from_an_exact_decomposition(self):
        rng = np.random.default_rng(0)
        kinds = rng.integers(6, size=60)
        counts = rng.poisson((500 * rng.random((6, 6)) ** 4)[kinds][:, kinds])
        profiles = np.sqrt(np.hstack([x / x.sum(axis=1, keepdims=True) for x in (counts, counts.T)]))
        left, values, _ = np.linalg.svd(profiles)
        exact = left[:, :6] * np.sqrt(values[:6])
        exact -= exact.mean(axis=0)
        exact /= np.linalg.norm(exact, axis=1, keepdims=True)
        ours = vectors_of(counts, 6)
        np.testing.assert_allclose(ours @ ours.T / 6, exact @ exact.T, atol=0.01)

    @parameterized.parameters(0, 2, 5)
    def test_unseen_tokens_get_zeros_however_little_text_there_is(self, seen):
        counts = np.zeros((8, 8))
        counts[np.arange(seen), np.roll(np.arange(seen), 1)] = 3
        spread = np.sqrt(np.square(vectors_of(counts, 16)).mean(axis=1))
        np.testing.assert_allclose(spread, np.arange(8) < seen, atol=1e-4)

    def test_words_that_are_used_alike_start_close_together(self):
        setup = Experiment.of(toy_run.config())
        table = np.asarray(setup.first_weights()[TOKEN_TABLE])
        words = [*toy_run.SOUNDS, *toy_run.COLOURS]
        vectors = table[[setup.start.tokenizer.encode(word).ids[0] for word in words]]
        nearest = (np.corrcoef(vectors) - 2 * np.eye(len(words))).argmax(axis=1)
        self.assertEqual([words[n] in toy_run.SOUNDS for n in nearest], [w in toy_run.SOUNDS for w in words])

    @parameterized.parameters(
        ({}, {"masked_lm"}),
        ({"objective": "replaced_tokens"}, {"generator"}),
        ({"masking.unit": "span", "loss.span_boundary": 1}, {"masked_lm", "span_boundary"}),
        ({"model.tied_output": False}, set()),
    )
    def test_the_table_has_the_usual_size_and_the_heads_that_share_it_have_the_gain(self, changes, heads):
        setup = recipes.new_setup("mlm_base", changes)
        weights = jax.device_get(setup.first_weights())
        spread = np.sqrt(np.square(weights[TOKEN_TABLE]).mean(axis=1))
        self.assertAlmostEqual(spread.max() / setup.start.architecture.init_std, 1, delta=0.2)
        raised = {name: set(x) for name, x in weights.items() if name.endswith(".scale") and (x != 1).any()}
        self.assertEqual(raised, {f"heads.{head}.norm.scale": {3} for head in heads})

    @parameterized.parameters((True, 1 / 3), (False, 1))
    def test_the_table_learns_more_slowly_only_if_it_starts_from_them(self, counted, share):
        setup = recipes.new_setup("mlm_base", {"start.token_vectors": counted})
        factors = rate_factors(setup.model_def.shapes, 2, setup.config)
        self.assertEqual(factors.pop(TOKEN_TABLE), share)
        self.assertEqual(set(factors.values()), {1})

    def test_held_out_rows_are_not_counted(self):
        data = recipes.setup("mlm_base").data
        (source,) = data.sources
        sampled = {row.tobytes() for rows in data.sample(10**9) for row in rows["tokens"]}
        self.assertLen(sampled, len(source.rows) - len(source.held_out))
        self.assertFalse(sampled & {row.tobytes() for row in source.rows.take(source.held_out)["tokens"]})

    def test_each_source_of_a_mixture_is_counted_by_its_share(self):
        data = recipes.setup("multilingual").data
        counted = [len(rows["tokens"]) for rows in data.sample(10 * 48)]
        np.testing.assert_allclose(counted, 10 * np.array(data.shares), atol=1)


class LocalAttentionTest(parameterized.TestCase):
    @parameterized.parameters(0, 1)
    def test_each_head_favours_its_own_neighbour_in_global_and_local_layers(self, layer):
        shape = {"heads": 4, "head_width": 64, "layers": 2, "window": 8, "local_rotary_base": 100.0}
        architecture = dataclasses.replace(recipes.setup("mlm_base").start.architecture, **shape)
        model_def = ModelDef.of(architecture, {})
        zeros = {name: np.zeros(shape, np.float32) for name, shape in model_def.shapes.items()}
        block = model_def.bind(zeros | local_attention_biases(architecture)).encoder.blocks[layer]
        context = Context(np.ones((1, 32), int), None, Dropout(None))
        scores, _ = block.attention.scores(np.zeros((1, 32, architecture.width), np.float32), context)
        np.testing.assert_array_equal(scores[0, :, 10].argmax(axis=-1), [11, 9, 12, 8])
        np.testing.assert_allclose(scores[0, :, 10].max(axis=-1), 16, rtol=1e-4)

    @parameterized.parameters({"model.attention_bias": False}, {"model.relative_positions": "none"})
    def test_a_model_that_has_no_place_for_it_starts_without(self, **changes):
        setup = recipes.new_setup("mlm_base", changes)
        self.assertFalse(setup.config.start.local_attention)
        self.assertNotIn("encoder.blocks.0.attention.query.bias", setup.first_weights())

    @parameterized.parameters(
        ("roberta", {"start.token_vectors": False, "model.norm_place": "pre"}),
        ("bert", {"model.embedding_width": 128}),
        ("electra", {}),
        ("bert", {"model.width": 64, "model.heads": 1}),
    )
    def test_with_learned_positions_most_tokens_attend_to_each_heads_neighbour(self, name, changes):
        shape = {"model.width": 256, "model.heads": 4, "model.layers": 2, "model.init_std": None}
        setup = recipes.new_setup(name, shape | changes)
        tokens = setup.data.batches[0]["tokens"][:1, :12].repeat(4, axis=1)

        @jax.jit
        def favourites(weights):
            encoder = setup.model_def.bind(weights).encoder
            return [encoder.trace(tokens).scores(layer)[0][0].argmax(axis=-1) for layer in (0, 1)]

        distances = np.median(np.array(favourites(setup.first_weights())) - np.arange(48), axis=-1)
        is_single = setup.config.model.heads == 1
        np.testing.assert_array_equal(distances, [[1], [-1]] if is_single else [[1, -1, 2, -2]] * 2)

    def test_one_setting_gives_the_papers_random_start(self):
        setup = recipes.new_setup("bert", {"start.random": True})
        self.assertEmpty(informed_weights(setup.config, setup.start.architecture, setup.heads, setup.data))
        self.assertEqual(set(rate_factors(setup.model_def.shapes, 1, setup.config).values()), {1})

    def test_a_generators_attention_starts_at_random_so_that_the_detector_can_learn(self):
        weights = recipes.new_setup("mlm_base", {"objective": "replaced_tokens"}).first_weights()
        name = "encoder.blocks.0.attention.query.bias"
        self.assertFalse(weights[f"heads.generator.{name}"].any())
        self.assertTrue(weights[name].any())


if __name__ == "__main__":
    absltest.main()
