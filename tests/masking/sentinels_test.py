import itertools

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.masking import NoisePlan, choose_noise, split_at_sentinels
from tests.masking.spans_test import run_lengths

END, SENTINELS = 1, np.arange(9_999, 9_899, -1)


def corrupt(plan, layouts):
    """Corrupts a row for each list of document lengths."""
    tokens, segments = np.zeros((2, len(layouts), plan.raw + 1), np.int32)
    for row, lengths in enumerate(layouts):
        ids = np.concatenate([[*range(2, 2 + length), END] for length in lengths])
        tokens[row, : len(ids)] = ids
        segments[row, : len(ids)] = np.repeat(np.arange(len(lengths)) + 1, np.add(lengths, 1))

    def one(key, tokens, segments):
        noise = choose_noise(key, tokens > END, segments, plan)
        return split_at_sentinels(tokens, segments, noise, plan, sentinels=SENTINELS, pad_id=0) | {
            "noise": noise
        }

    keys = jax.random.split(jax.random.key(0), len(layouts))
    return jax.device_get(jax.jit(jax.vmap(one))(keys, tokens, segments))


def splice(inputs, targets, sentinels=SENTINELS):
    spans = {}
    for token in targets[:-1]:
        if token in sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == list(sentinels[: len(spans)]) and all(spans.values())
    return [original for token in inputs for original in spans.get(token, [token])]


class SentinelsTest(parameterized.TestCase):
    @parameterized.parameters((512, 568, 114), (128, 141, 29))
    def test_a_full_row_has_the_papers_lengths(self, inputs, raw, targets):
        plan = NoisePlan(inputs, 0.15, 3.0)
        self.assertEqual((plan.raw, plan.targets), (raw, targets))
        rows = corrupt(plan, [[raw]] * 200)
        self.assertEqual(rows["input_segments"].sum(axis=1).tolist(), [inputs] * 200)
        self.assertEqual(rows["target_segments"].sum(axis=1).tolist(), [targets] * 200)
        # A uniform cut of k tokens into s runs leaves a run of one with the chance (s - 1) / (k - 1).
        noise, lengths = round(0.15 * raw), run_lengths(rows["noise"])
        self.assertLen(lengths, 200 * round(noise / 3))
        self.assertAlmostEqual((lengths == 1).mean(), (round(noise / 3) - 1) / (noise - 1), delta=0.03)

    @parameterized.parameters((128, 0.15, 3.0), (64, 0.5, 1.0), (40, 0.3, 8.0), (8, 0.15, 3.0))
    def test_targets_restore_every_document_of_a_packed_row(self, inputs, rate, mean_span):
        plan, rng, layouts = NoisePlan(inputs, rate, mean_span), np.random.default_rng(0), []
        for longest in itertools.islice(itertools.cycle([1, 2, 4, 8, 20, 100]), 300):
            layouts.append([])
            while (room := plan.raw - sum(layouts[-1]) - plan.gap * len(layouts[-1])) > 0:
                layouts[-1].append(min(room, int(rng.integers(1, longest + 1))))
        rows = corrupt(plan, layouts)
        for row, lengths in enumerate(layouts):
            for segment, length in enumerate(lengths, 1):
                shown = rows["inputs"][row][rows["input_segments"][row] == segment].tolist()
                told = rows["targets"][row][rows["target_segments"][row] == segment].tolist()
                self.assertEqual(splice(shown, told), [*range(2, 2 + length), END])
                self.assertIn(told[-1:], ([], [END]))
            self.assertAlmostEqual(rows["noise"][row].sum(), rate * sum(n for n in lengths if n > 1), delta=1)

    def test_the_span_of_a_short_text_lands_anywhere(self):
        noise = corrupt(NoisePlan(32, 0.15, 3.0), [[20]] * 1_000)["noise"]
        np.testing.assert_array_equal(run_lengths(noise), 3)
        np.testing.assert_allclose(np.bincount(noise.argmax(axis=1)) / 1_000, np.full(18, 1 / 18), atol=0.025)


if __name__ == "__main__":
    absltest.main()
