import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from sklearn.metrics import roc_auc_score

from mlm.objectives.replaced_tokens import _histogram
from tests import recipes

TABLE = "encoder.embeddings.tokens.embedding"


class ReplacedTokensTest(parameterized.TestCase):
    @parameterized.parameters("electra", "deberta_v3")
    def test_each_loss_trains_its_own_network_and_only_shared_tables_learn_from_both(self, name):
        setup = recipes.setup(name)
        weights, batch = setup.first_weights(), recipes.corrupt(setup.objective, setup.data.batches[0])

        def loss(weights, shares):
            terms = setup.objective.terms(setup.model_def.bind(weights), jax.device_put(batch), None)
            return shares @ jnp.array([terms[term].total for term in setup.objective.loss_weights])

        gradients = jax.jit(jax.grad(loss))
        guessing, detecting = (
            {name for name, array in gradients(weights, shares).items() if np.any(array)}
            for shares in jnp.eye(2)
        )
        generator = {name for name in weights if name.startswith("heads.generator.")}
        shared = {n for n in weights if n.startswith("encoder.embeddings.")} if name == "electra" else set()
        self.assertEqual(guessing, generator | shared)
        self.assertEqual(detecting, weights.keys() - generator)
        if name == "deberta_v3":
            np.testing.assert_array_equal(weights[TABLE], weights[f"heads.generator.{TABLE}"])

    def test_a_sample_that_hits_the_original_is_labelled_original(self):
        setup = recipes.setup("electra")
        batch = jax.device_put(recipes.corrupt(setup.objective, setup.data.batches[0]))
        favourite = int(np.bincount(batch["targets"][batch["counted"]]).argmax())
        certain = jnp.zeros(setup.start.architecture.vocab_size).at[favourite].set(1e3)
        model = setup.model_def.bind(setup.first_weights() | {"heads.generator.bias": certain})
        terms = jax.jit(lambda: setup.objective.terms(model, batch, None))()
        missed = (batch["chosen"] & (batch["tokens"] != favourite)).sum()
        self.assertLess(missed, batch["chosen"].sum())
        self.assertEqual(terms["replaced_share"], (missed, (batch["segments"] > 0).sum()))

    def test_the_auc_of_batches_added_up_is_scikit_learns_of_all_their_real_tokens(self):
        rng, objective = np.random.default_rng(0), recipes.setup("electra").objective
        replaced, real = rng.random((2, 3, 8, 50)) < [[[[0.12]]], [[[0.9]]]]
        scores = (rng.normal(size=real.shape) + replaced) * [[[0.5]], [[2]], [[9]]] - 2
        sums = sum(np.array(_histogram(*batch)) for batch in zip(scores, replaced, real, strict=True))
        found = objective.means({"detection_auc": sums})["detection_auc"]
        self.assertAlmostEqual(found, roc_auc_score(replaced[real], scores[real]), delta=1e-3)
        self.assertNotIn("detection_auc", objective.means({"detection_auc": ([0, 0], [3, 4])}))

    def test_collapse_is_named(self):
        objective = recipes.setup("electra").objective
        sums = {"replaced_share": (1, 8), "detection_loss": (0.38, 1), "detection_auc": ([1, 1], [8, 8])}
        metrics = objective.means(sums)
        self.assertAlmostEqual(metrics["baseline_detection_loss"], math.log(8) / 8 + 7 / 8 * math.log(8 / 7))
        self.assertEqual(metrics["baseline_detection_accuracy"], 7 / 8)
        no_better, at_chance = objective.warnings(metrics)
        self.assertIn("detection_loss is no better than its baseline", no_better)
        self.assertIn("cannot tell replaced tokens apart", at_chance)
        healthy = sums | {"detection_loss": (0.3, 1), "detection_auc": ([0, 2], [12, 4])}
        self.assertEmpty(objective.warnings(objective.means(healthy)))
        self.assertIn("little to detect", objective.warnings({"replaced_share": 0.01})[0])


if __name__ == "__main__":
    absltest.main()
