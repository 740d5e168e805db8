from absl.testing import absltest, parameterized
from hypothesis import given

from mlm.text.tokenizers import KINDS, load_tokenizer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.samples import (
    any_text,
    assert_same_ids,
    assert_same_queries,
    corpus,
    quickly,
    reference,
    scratch,
    trained,
)


class ExportTest(parameterized.TestCase):
    def export(self, tokenizer, *, token_types=False):
        directory = scratch(self)
        tokenizer.export(directory, max_length=64, token_types=token_types)
        return directory

    @parameterized.product(kind=KINDS, model_type=("bert", "modernbert", "roberta", "t5", "deberta-v2"))
    def test_transformers_gives_the_same_ids_beside_any_model(self, kind, model_type):
        theirs = reference(self.export(trained(kind)), model_type)
        assert_same_ids(self, trained(kind), theirs)
        assert_same_queries(self, trained(kind), theirs)
        self.assertLen(theirs, trained(kind).size)
        self.assertEqual((theirs.pad_token_id, theirs.mask_token_id, theirs.model_max_length), (0, 4, 64))

    @parameterized.parameters((False, False), (True, False), (False, True), (True, True))
    def test_sentencepiece_is_translated_exactly(self, lowercase, strip_accents):
        tokenizer = trained("sentencepiece", lowercase=lowercase, strip_accents=strip_accents)
        theirs = reference(self.export(tokenizer), "bert")
        assert_same_ids(self, tokenizer, theirs)

        @quickly
        @given(any_text)
        def agrees(text):
            assert_same_ids(self, tokenizer, theirs, [text])

        agrees()

    def test_ties_are_broken_alike_deep_into_a_long_document(self):
        tokenizer = trained("sentencepiece")
        text = " ".join(f"{document[:300]} {'0' * (n % 23)}" for n, document in enumerate(corpus() * 10))
        assert_same_ids(self, tokenizer, reference(self.export(tokenizer), "bert"), [text])

    @parameterized.parameters(False, True)
    def test_single_texts_and_pairs_are_framed(self, token_types):
        tokenizer = trained("wordpiece")
        theirs = reference(self.export(tokenizer, token_types=token_types), "bert")
        cat, mat = tokenizer.encode("cat mat").ids
        self.assertEqual(theirs("cat")["input_ids"], [2, cat, 3])
        self.assertEqual(theirs("cat", "mat")["input_ids"], [2, cat, 3, mat, 3])
        self.assertEqual(theirs("cat", "mat").get("token_type_ids"), [0, 0, 0, 1, 1] if token_types else None)

    @parameterized.parameters(*KINDS)
    def test_an_export_loads_here_again(self, kind):
        tokenizer = trained(kind, lowercase=True, strip_accents=True)
        again = load_tokenizer(self.export(tokenizer))
        self.assertEqual((again.kind, again.fingerprint), (kind, tokenizer.fingerprint))
        for text in (*AWKWARD_TEXTS, "a [SEP] [MASK]"):
            self.assertEqual(again.encode(text).ids, tokenizer.encode(text).ids)


if __name__ == "__main__":
    absltest.main()
