from absl.testing import absltest

import mlm
from mlm.errors import UserError
from mlm.hub.download import locate
from tests.hub.references import transformers

from benchmarks import parity  # isort: skip  Only after the check that PyTorch is there.

NAME = "google/bert_uncased_L-2_H-128_A-2"


class PublishedModelTest(absltest.TestCase):
    def test_fill_gives_the_top_five_of_the_pipeline(self):
        try:
            directory = locate(NAME)
        except UserError as error:
            self.skipTest(f"needs a model from the hub: {error}")
        model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.assertEqual(parity.same_top_five(mlm.load(NAME), model, tokenizer), [True] * 5)


if __name__ == "__main__":
    absltest.main()
