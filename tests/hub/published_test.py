import numpy as np
from absl.testing import absltest

import mlm
from mlm.hub.download import locate
from mlm.workdir.directory import Workdir
from tests import toy_run
from tests.hub.references import transformers
from tests.marks import needs_hub_model, needs_module, slow

from benchmarks import parity  # isort: skip  Only after the check that PyTorch is there.

NAME = "google/bert_uncased_L-2_H-128_A-2"


class PublishedModelTest(absltest.TestCase):
    def test_fill_gives_the_top_five_of_the_pipeline(self):
        needs_hub_model(NAME)
        directory = locate(NAME)
        model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.assertEqual(parity.same_top_five(mlm.load(NAME), model, tokenizer), [True] * 5)

    @slow
    def test_e5_gives_the_vectors_of_sentence_transformers_with_its_prefixes(self):
        needs_hub_model(name := "intfloat/e5-small-v2")
        ours, texts = mlm.load(name), ["When does the ferry leave?"]
        theirs = needs_module("sentence_transformers").SentenceTransformer(str(locate(name)))
        for query, prefix in {True: "query: ", False: "passage: "}.items():
            np.testing.assert_allclose(
                ours.embed(texts, query=query), theirs.encode(texts, prompt=prefix), atol=1e-5
            )

    @slow
    def test_a_run_from_a_pinned_model_records_its_commit(self):
        needs_hub_model(NAME)
        commit, workdir = locate(NAME).name, toy_run.scratch()
        settings = f"--config.init={NAME}@{commit}", "--config.train.steps=1", "--config.train.freeze_body"
        result = toy_run.command("--config=classify", *settings, f"--workdir={workdir}")
        self.assertEqual(result.status, 0, result.err)
        self.assertDictContainsSubset({"source": NAME, "commit": commit}, Workdir(workdir).record().origin)


if __name__ == "__main__":
    absltest.main()
