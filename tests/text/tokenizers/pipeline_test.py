import pickle

import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import given

from mlm.text.tokenizers import KINDS, load_tokenizer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.samples import any_text, pieces, quickly, scratch, trained


def word_groups(tokenizer, text):
    ids = np.array(tokenizer.encode(text).ids)
    return np.split(ids, np.flatnonzero(tokenizer.starts_word[ids[1:]]) + 1)


@parameterized.parameters(*KINDS)
class EveryKindTest(parameterized.TestCase):
    def test_a_batch_is_its_texts_end_to_end(self, kind):
        ids, lengths = trained(kind).encode_batch(AWKWARD_TEXTS)
        rows = [trained(kind).encode(text).ids for text in AWKWARD_TEXTS]
        self.assertEqual(ids.dtype, np.int32)
        self.assertEqual(lengths.tolist(), [len(row) for row in rows])
        self.assertEqual(ids.tolist(), [token_id for row in rows for token_id in row])

    def test_many_texts_at_once_get_the_ids_and_offsets_of_each_alone(self, kind):
        texts = [*AWKWARD_TEXTS, "", "half \ud83d a pair"]
        self.assertEqual(trained(kind).encode_all(texts), [trained(kind).encode(text) for text in texts])
        self.assertEqual(trained(kind).encode_all([]), [])

    def test_an_empty_batch_is_empty(self, kind):
        self.assertEqual([part.size for part in trained(kind).encode_batch([])], [0, 0])

    def test_text_that_spells_control_tokens_stays_text(self, kind):
        ids, _ = trained(kind).encode_batch(["a [SEP] b[MASK] [CLS]"])
        self.assertTrue(trained(kind).is_text[ids].all())

    def test_a_mask_in_a_query_is_one_id_with_nothing_stray_beside_it(self, kind):
        tokenizer, query = trained(kind), "The [MASK] sat on the [MASK]."
        encoded = tokenizer.encode_query(query)
        words = ["The", "[MASK]", "sat", "on", "the", "[MASK]", "."]
        self.assertEqual([query[start:end] for start, end in encoded.offsets], words)
        self.assertEqual(encoded.ids.count(tokenizer.special.mask), 2)

    def test_other_control_tokens_in_a_query_stay_text(self, kind):
        self.assertEqual(trained(kind).encode_query("a [SEP] b").ids, trained(kind).encode("a [SEP] b").ids)

    def test_a_word_of_several_pieces_is_one_group(self, kind):
        groups = word_groups(trained(kind), "the drinyquhot cat")
        self.assertLen(groups, 3)
        self.assertGreaterEqual(len(groups[1]), 3)

    def test_newlines_and_punctuation_do_not_glue_words_together(self, kind):
        groups = word_groups(trained(kind), "cat\nsat,mat.\n\nThe(cat")
        words = [trained(kind).decode(group).strip("\n ,.(") for group in groups]
        self.assertEqual([word for word in words if word], ["cat", "sat", "mat", "The", "cat"])

    def test_surfaces_read_as_running_text(self, kind):
        ids = trained(kind).encode("the drinyquhot cat").ids
        self.assertEqual("".join(map(trained(kind).surface, ids)).lstrip(), "the drinyquhot cat")

    def test_decoding_leaves_out_control_tokens(self, kind):
        self.assertEqual(trained(kind).decode([2, *trained(kind).encode("The cat").ids, 3, 0]), "The cat")

    def test_offsets_point_into_the_original_text(self, kind):
        text = "İİ  😀 The\n cat"
        offsets = trained(kind, lowercase=True, strip_accents=True).encode(text).offsets
        self.assertContainsSubsequence([text[start:end] for start, end in offsets], ["😀", "cat"])

    def test_undecodable_bytes_in_a_query_are_survived(self, kind):
        self.assertIn(4, trained(kind).encode_query("caf\udce9 [MASK]").ids)

    def test_saving_and_pickling_change_nothing(self, kind):
        tokenizer, directory = trained(kind), scratch(self) / "new"
        tokenizer.save(directory)
        for copy in (load_tokenizer(directory), pickle.loads(pickle.dumps(tokenizer))):
            self.assertEqual(copy.fingerprint, tokenizer.fingerprint)
            for text in (*AWKWARD_TEXTS, "[SEP]"):
                self.assertEqual(copy.encode(text), tokenizer.encode(text))

    def test_other_settings_give_another_fingerprint(self, kind):
        self.assertNotEqual(trained(kind).fingerprint, trained(kind, strip_accents=True).fingerprint)


class PropertiesTest(parameterized.TestCase):
    @quickly
    @given(any_text)
    def test_bpe_loses_nothing(self, text):
        self.assertEqual(trained("bpe").decode(trained("bpe").encode(text).ids), text)

    @quickly
    @given(any_text)
    def test_sentencepiece_has_no_unknown_token(self, text):
        tokenizer = trained("sentencepiece")
        self.assertNotIn("[UNK]", pieces(tokenizer, tokenizer.encode(text).ids))

    @quickly
    @given(any_text, any_text)
    def test_offsets_of_a_query_lie_in_the_text(self, before, after):
        query = f"{before}[MASK]{after}"
        for kind in KINDS:
            encoded = trained(kind).encode_query(query)
            self.assertEqual(encoded.offsets[encoded.ids.index(4)], (len(before), len(before) + 6))
            for start, end in encoded.offsets + trained(kind).encode(query).offsets:
                self.assertTrue(0 <= start <= end <= len(query))


if __name__ == "__main__":
    absltest.main()
