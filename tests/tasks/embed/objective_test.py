import numpy as np
from absl.testing import absltest
from scipy.special import logsumexp

import mlm
from mlm.tasks.embed.objective import Embedding
from mlm.text.readers.examples import Related
from tests import task_models
from tests.hub.references import torch
from tests.marks import needs_module

losses = needs_module("sentence_transformers.sentence_transformer.losses")

TRIPLES = [
    Related("cat", "a pet", ("a car",)),
    Related("sea", "salt water", ("sand",)),
    Related("red", "hue", ("ox",)),
]


def ours(examples, sizes=(), parts=1):
    loaded = task_models.loaded("bare").loaded
    task = task_models.task_of(loaded, task="embed")
    task.sizes, task.parts = sizes, parts
    return task_models.loss_and_gradient(task, loaded, task_models.packed(task, examples, rows=4))


def columns(examples):
    texts = zip(*((each.query, each.positive, *each.negatives) for each in examples), strict=True)
    return [torch.tensor(task_models.loaded("bare").embed(column)) for column in texts]


class ContrastiveTest(absltest.TestCase):
    def test_nested_sizes_average_the_loss_of_sentence_transformers(self):
        reference = losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings
        expected = [reference([x[:, :size] for x in columns(TRIPLES)], None).item() for size in (4, 16)]
        self.assertAlmostEqual(ours(TRIPLES, sizes=[4])[0], np.mean(expected), delta=1e-4)

    def test_scored_pairs_have_its_cosent_loss(self):
        pairs = [
            each._replace(negatives=(), score=s) for each, s in zip(TRIPLES, (1.0, 4.5, 2.0), strict=True)
        ]
        expected = losses.CoSENTLoss(None).compute_loss_from_embeddings(
            columns(pairs), torch.tensor([1, 4.5, 2])
        )
        self.assertAlmostEqual(ours(pairs)[0], expected.item(), delta=1e-4)

    def test_no_copy_of_a_querys_positive_is_its_negative(self):
        pairs = [
            Related("cat", "a pet"),
            Related("dog", "A pet"),
            Related("dog", "barks"),
            Related("sea", "salt"),
        ]
        queries, positives = (column.numpy() for column in columns(pairs))
        scores, rivals = 20 * queries @ positives.T, [[0, 2, 3], [1, 3], [2, 3], [0, 1, 2, 3]]
        expected = np.mean([logsumexp(scores[n, each]) - scores[n, n] for n, each in enumerate(rivals)])
        self.assertAlmostEqual(ours(pairs)[0], expected, delta=1e-4)

    def test_scores_that_cannot_be_learnt_from_are_refused(self):
        config, scored = mlm.load_config("embed"), [each._replace(score=1.0) for each in TRIPLES]
        with self.assertRaisesRegex(mlm.UserError, "no order to learn"):
            Embedding.head_options(config, None, scored)
        with self.assertRaisesRegex(mlm.UserError, "a score and a negative"):
            Embedding.head_options(config, None, [*scored, TRIPLES[0]._replace(score=2.0)])

    def test_a_batch_in_parts_keeps_all_its_negatives(self):
        (whole, gradient), (split, split_gradient) = ours(TRIPLES), ours(TRIPLES, parts=2)
        self.assertAlmostEqual(whole, split, delta=1e-5)
        np.testing.assert_allclose(gradient, split_gradient, atol=1e-4)


if __name__ == "__main__":
    absltest.main()
