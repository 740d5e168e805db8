from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers import KINDS, load_tokenizer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.samples import SIZE, assert_same_ids, pieces, reference, scratch, trained

WORDS = ["angiogram", "stent", "Tachycardia", "hémostase", "IL-10"]
TEXT = "The stent, a hémostase and IL-10 sat on the angiogram. Tachycardia is more"


@parameterized.parameters(*KINDS)
class AddedWordsTest(parameterized.TestCase):
    def test_each_word_is_one_new_id_and_old_ids_stay(self, kind):
        old, new = trained(kind), trained(kind).with_words(WORDS)
        self.assertEqual(pieces(new, range(new.size)), pieces(old, range(SIZE)) + WORDS)
        self.assertEqual(new.encode(" ".join(WORDS)).ids, list(range(SIZE, SIZE + 5)))
        self.assertTrue((new.is_text & new.starts_word)[SIZE:].all())
        self.assertEqual((old.size, new.kind), (SIZE, kind))
        self.assertNotEqual(new.fingerprint, old.fingerprint)

    def test_other_text_is_encoded_as_before(self, kind):
        old, new = trained(kind), trained(kind).with_words(WORDS)
        for text in (*AWKWARD_TEXTS, "persistent stents", "a [SEP]"):
            self.assertEqual(new.encode(text).ids, old.encode(text).ids)

    def test_known_and_repeated_words_add_nothing(self, kind):
        self.assertEqual(trained(kind).with_words(["cat", "stent", "stent "]).size, SIZE + 1)

    def test_a_word_spelt_like_an_inner_piece_gets_its_own_id(self, kind):
        old = trained(kind)
        inner = [old.surface(i) for i in range(SIZE) if not old.starts_word[i]]
        word = next(text for text in inner if text.isalpha() and len(old.encode(f" {text}").ids) > 1)
        new, directory = old.with_words([word]), scratch(self)
        self.assertEqual(new.encode(f"the {word}").ids[-1], SIZE)
        self.assertEqual(new.decode(new.encode(f"the {word}").ids), f"the {word}")
        new.export(directory, max_length=64, token_types=False)
        theirs = reference(directory, "bert")
        self.assertEqual(theirs.decode(new.encode(f"the {word}").ids), f"the {word}")

    def test_words_follow_lower_casing(self, kind):
        new = trained(kind, lowercase=True, strip_accents=True).with_words(["Stent", "STENT"])
        self.assertEqual(new.encode("stent Stent").ids, [SIZE, SIZE])

    def test_words_and_spacing_survive_saving_and_export(self, kind):
        new, saved, exported = trained(kind).with_words(WORDS), scratch(self), scratch(self)
        new.save(saved)
        new.export(exported, max_length=64, token_types=False)
        ids = new.encode(TEXT).ids
        for tokenizer in (new, load_tokenizer(saved), load_tokenizer(exported)):
            self.assertEqual(tokenizer.encode(TEXT).ids, ids)
            self.assertEqual(tokenizer.decode(ids), TEXT)
        theirs = reference(exported, "modernbert")
        assert_same_ids(self, new, theirs, [TEXT, "(stent)"])
        self.assertEqual(theirs.decode(ids), TEXT)

    def test_blank_words_and_control_tokens_are_refused(self, kind):
        for word in (" ", "[SEP]"):
            with self.assertRaisesRegex(UserError, "cannot add"):
                trained(kind).with_words([word])


if __name__ == "__main__":
    absltest.main()
