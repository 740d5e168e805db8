import collections
from pathlib import Path

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.corpus import Corpus
from mlm.text.mixture import Mixture, read_weights, split_sources


class MixtureTest(parameterized.TestCase):
    def sources(self, files):
        root = Path(self.create_tempdir())
        for name, text in files.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
        return split_sources(Corpus.find(str(root)))

    def test_files_are_grouped_by_directory_or_by_name_less_the_shard(self):
        names = ["de/a.txt", "de/b.txt", "sw.txt", "pt-BR_001.txt", "pt-BR_002.txt", "zh-00001-of-00002.txt"]
        sources = self.sources(dict.fromkeys(names, "text"))
        self.assertEqual(
            {n: len(c.files) for n, c in sources.items()}, {"de": 2, "pt-BR": 2, "sw": 1, "zh": 1}
        )

    def test_what_all_names_share_is_left_out(self):
        self.assertEqual(list(self.sources({"news.2020.de.txt": "a", "news.2020.sw.TXT": "b"})), ["de", "sw"])

    @parameterized.parameters((1.0, "", 1 / 17), (0.5, "", 1 / 5), (0.0, "", 1 / 2), (0.5, " b = 4,", 1 / 2))
    def test_the_tokenizers_sample_follows_the_shares(self, alpha, weights, share):
        sources = self.sources({"a.txt": "aaaaaaaaa\n" * 1_600, "b.txt": "bbbbbbbbb\n" * 100})
        letters = collections.Counter(
            "".join(Mixture(sources, alpha, read_weights(weights, ["a", "b"])).sample(9_000))
        )
        self.assertBetween(letters.total(), 8_950, 9_010)
        self.assertAlmostEqual(letters["b"] / letters.total(), share, delta=0.005)

    @parameterized.parameters(
        ("dee=2", "did you mean de"), ("de", "NAME=NUMBER"), ("de=0", "1e-6"), ("de=nan", "de=nan")
    )
    def test_bad_weights_are_refused(self, setting, message):
        with self.assertRaisesRegex(UserError, message):
            read_weights(setting, ["de", "sw"])


if __name__ == "__main__":
    absltest.main()
