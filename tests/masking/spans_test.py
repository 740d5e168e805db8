import itertools
import math

import jax
import numpy as np
from absl.testing import absltest

from mlm import masking
from mlm.masking.spans import span_lengths
from tests.masking.tokens_test import over_seeds


def run_lengths(rows):
    return np.array([len(list(run)) for row in rows for flag, run in itertools.groupby(row) if flag])


def spans_as_described(rng, starts, rate):
    """The paper's procedure, a step at a time."""
    chances = 0.8 ** np.arange(10)
    chosen, budget = np.zeros(len(starts), bool), math.ceil(rate * len(starts))
    while chosen.sum() < budget:
        words = 1 + rng.choice(10, p=chances / chances.sum())
        if chosen[place := rng.integers(len(starts))]:
            continue
        while not starts[place]:
            place -= 1
        while place < len(starts) and chosen.sum() < budget and (words := words - starts[place]) >= 0:
            chosen[place] = True
            place += 1
    return chosen


class SpansTest(absltest.TestCase):
    def test_lengths_are_geometric_and_renormalised(self):
        lengths = np.asarray(span_lengths(jax.random.key(0), (100_000,), 0.2, 10))
        expected = 0.2 * 0.8 ** np.arange(10) / (1 - 0.8**10)
        np.testing.assert_allclose(np.bincount(lengths)[1:] / len(lengths), expected, atol=0.004)
        self.assertAlmostEqual(lengths.mean(), 3.80, delta=0.03)

    def test_merged_spans_are_distributed_as_in_the_plain_procedure(self):
        rng = np.random.default_rng(0)
        starts = np.append(True, rng.random(509) < 0.7)
        ours = over_seeds(lambda key: masking.choose_spans(key, np.ones(510, bool), starts, 0.15), 500)
        theirs = [spans_as_described(rng, starts, 0.15) for _ in range(500)]
        np.testing.assert_array_equal(ours.sum(axis=1), 77)
        shares = [
            np.bincount(run_lengths(rows).clip(0, 15)) / len(run_lengths(rows)) for rows in (ours, theirs)
        ]
        np.testing.assert_allclose(*map(np.cumsum, shares), atol=0.025)
        self.assertTrue(starts[(ours & ~np.roll(ours, 1, axis=1)).nonzero()[1]].all())
        ends_inside_a_word = (ours[:, :-1] & ~ours[:, 1:] & ~starts[1:]).sum(axis=1)
        self.assertEqual(ends_inside_a_word.max(), 1)

    def test_a_span_stops_at_the_end_of_its_document(self):
        # With spans of ten words and a budget of three, one that went on would leave no gap.
        maskable = np.arange(8) != 4
        chosen = over_seeds(lambda key: masking.choose_spans(key, maskable, maskable, 2 / 7, stop=0), 2_000)
        self.assertFalse(chosen[:, 4].any())
        self.assertLess((chosen[:, 3] & chosen[:, 5]).mean(), 0.08)

    def test_a_short_text_is_masked_in_varied_places(self):
        words = np.ones(20, bool)
        chosen = over_seeds(lambda key: masking.choose_spans(key, words, words, 0.15), 1_000)
        np.testing.assert_array_equal(chosen.sum(axis=1), 3)
        self.assertBetween(chosen.mean(axis=0).min(), 0.04, chosen.mean(axis=0).max())
        self.assertLess(chosen.mean(axis=0).max(), 0.22)

    def test_a_span_has_one_fate(self):
        tokens, chosen = np.full(60, 9), np.arange(60) % 6 > 1

        def corrupt(key):
            leaders = masking.span_edges(chosen)[0]
            return masking.corrupt_tokens(
                key, tokens, chosen, mask_id=4, text_ids=np.array([7]), leaders=leaders
            )

        spans = over_seeds(corrupt, 1_000).reshape(-1, 6)[:, 2:]
        self.assertTrue((spans == spans[:, :1]).all())
        np.testing.assert_allclose(
            [(spans == token).mean() for token in (4, 7, 9)], [0.8, 0.1, 0.1], atol=0.015
        )


if __name__ == "__main__":
    absltest.main()
