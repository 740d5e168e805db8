import collections
import types

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.objectives.duplicates import stems_of
from tests import recipes


class DuplicatesTest(parameterized.TestCase):
    def test_a_stem_ignores_case_and_endings_but_joins_no_bytes_or_control_tokens(self):
        surfaces = [" Play", "playing", " plan", " a", "A", "\ufffd", "\ufffd", "", ""]
        tokenizer = types.SimpleNamespace(size=9, surface=surfaces.__getitem__, is_text=np.arange(9) < 7)
        stems = stems_of(tokenizer).tolist()
        self.assertEqual([stems.index(stem) for stem in stems], [0, 0, 2, 3, 3, 5, 6, 7, 8])

    def test_the_labels_are_those_of_counting_each_documents_inputs(self):
        setup = recipes.setup("mlm_fast")
        batch, tokenizer = recipes.corrupt(setup.objective, setup.data.batches[0]), setup.start.tokenizer
        np.testing.assert_array_equal(batch["shown"], tokenizer.is_text[batch["inputs"]])
        places = list(zip(*batch["shown"].nonzero(), strict=True))
        stems = stems_of(tokenizer)[batch["inputs"]]
        keys = [(place[0], batch["segments"][place], stems[place]) for place in places]
        counts = collections.Counter(keys)
        self.assertEqual(batch["duplicated"][batch["shown"]].tolist(), [counts[key] > 1 for key in keys])
        self.assertBetween(batch["duplicated"][batch["shown"]].mean(), 0.1, 0.9)

    @parameterized.parameters({}, {"start.token_vectors": False, "model.width": 128, "model.heads": 2})
    def test_the_head_starts_on_a_tokens_copy_or_else_on_cls(self, **changes):
        shape = {"model.width": 256, "model.heads": 4, "model.init_std": None}
        setup = recipes.new_setup("mlm_fast", shape | changes)
        tokenizer = setup.start.tokenizer
        seen = np.flatnonzero(setup.data.rows.store.counts > 5)
        words = seen[np.unique(stems_of(tokenizer)[seen], return_index=True)[1]][:12]
        tokens = np.array([[tokenizer.special.start, *words, *words[:6]]])

        @jax.jit
        def favourites(weights):
            return setup.model_def.bind(weights).encoder.trace(tokens).scores(0)[0][0].argmax(axis=-1)

        heads, expected = favourites(setup.first_weights()), [*range(13, 19), *[0] * 6, *range(1, 7)]
        self.assertGreater(np.mean(heads[-1, 1:] == np.array(expected)), 0.9)
        self.assertEqual(np.median(heads[0] - np.arange(19)), 1)

    @parameterized.parameters(
        {"model.heads": 1},
        {"model.embedding_width": 8},
        {"start.random": True},
        {"model.relative_positions": "none", "model.learned_positions": True},
    )
    def test_a_model_with_no_place_for_the_head_still_has_the_loss(self, **changes):
        setup = recipes.new_setup("mlm_fast", changes)
        self.assertIn("heads.duplicates.bias", setup.first_weights())
        self.assertEqual(setup.objective.loss_weights, {"masked_loss": 1, "duplicates_loss": 1})


if __name__ == "__main__":
    absltest.main()
