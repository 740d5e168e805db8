import tracemalloc

from absl.testing import absltest

from mlm.text.tokenizers.training import PASSAGE_CHARACTERS, passages, sample_passages


def numbered(count):
    return (f"{number:099} " for number in range(count))


class SamplingTest(absltest.TestCase):
    def test_passages_are_short_and_lose_nothing(self):
        for document in ("word " * 3000, "中" * 5000, " " * 2500):
            self.assertEqual("".join(passages(document)), document)
            self.assertLessEqual(max(map(len, passages(document))), PASSAGE_CHARACTERS)

    def test_words_are_not_cut(self):
        self.assertEqual({word for part in passages("seventy " * 900) for word in part.split()}, {"seventy"})

    def test_sample_is_bounded_and_spread_over_the_corpus(self):
        sample = sample_passages(numbered(20_000), characters=100_000, seed=0)
        self.assertLen(sample, 1000)
        for quarter in range(4):
            self.assertBetween(sum(int(passage) // 5000 == quarter for passage in sample), 200, 300)

    def test_seed_decides_the_sample(self):
        first, again, other = (sample_passages(numbered(500), characters=5000, seed=s) for s in (0, 0, 1))
        self.assertEqual(first, again)
        self.assertNotEqual(set(first), set(other))

    def test_memory_is_level_in_corpus_size(self):
        peaks = []
        for count in (2000, 20_000):
            tracemalloc.start()
            sample_passages(numbered(count), characters=100_000, seed=0)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        self.assertLess(peaks[1], 1.5 * peaks[0])


if __name__ == "__main__":
    absltest.main()
