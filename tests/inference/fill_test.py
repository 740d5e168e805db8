import dataclasses
import functools

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.inference.fill import joined
from mlm.inference.pretrained import Pretrained
from tests import toy_run
from tests.text.tokenizers import samples


@functools.cache
def model():
    return mlm.load(toy_run.learnt()[0])


class FillTest(parameterized.TestCase):
    @parameterized.parameters("", "the cat meows .", "the [mask] meows .")
    def test_a_text_without_a_mask_is_refused(self, text):
        with self.assertRaisesRegex(mlm.UserError, r"no blank to fill; mark one with \[MASK\]"):
            model().fill(text)

    def test_each_of_two_masks_is_filled_alone_with_the_spacing_kept(self):
        sound, colour = model().fill(" the  duck [MASK]\ton [MASK] coal.")
        self.assertEqual(sound[0].text, " the  duck quacks\ton [MASK] coal.")
        self.assertEqual(colour[0].text, " the  duck [MASK]\ton black coal.")

    def test_masks_beyond_the_length_get_windows_and_come_back_in_order(self):
        filler = " ".join(toy_run.sentences(20, seed=3))
        text = f"the bee [MASK] on red clay . {filler} the lion [MASK] on red clay . {filler} [MASK]"
        first, far, last = model().fill(text, top=len(toy_run.SOUNDS))
        self.assertEqual(first[0].text, text.replace("[MASK]", "hums", 1))
        self.assertIn(f"the lion {far[0].token} on red clay", far[0].text)
        self.assertEndsWith(last[0].text, f". {last[0].token}")

        # The window is the 14 tokens around the mask.
        words = text.split()
        at = words.index("[MASK]", 3)
        (alone,) = model().fill(" ".join(words[at - 7 : at + 7]), top=len(far))
        self.assertEqual([(c.id, c.score) for c in far], [(c.id, c.score) for c in alone])

    def test_scores_are_those_of_the_module_and_no_control_token_is_offered(self):
        (candidates,) = model().fill("the cat [MASK] on", top=10_000)
        tokenizer, network = model().tokenizer, model().model
        self.assertCountEqual([c.id for c in candidates], np.flatnonzero(tokenizer.is_text))
        ids = [
            tokenizer.special.start,
            *tokenizer.encode_query("the cat [MASK] on").ids,
            tokenizer.special.end,
        ]
        logits = np.asarray(network.logits("masked_lm", network.encoder(np.array([ids]))))[0, 3]
        expected = np.exp(logits) / np.exp(logits).sum()
        scores = [c.score for c in candidates]
        np.testing.assert_allclose(scores, expected[[c.id for c in candidates]], atol=1e-5)
        self.assertEqual(scores, sorted(scores, reverse=True))

    def test_a_model_without_the_head_neither_fills_nor_is_measured(self):
        headless = Pretrained(dataclasses.replace(model().loaded, heads={}))
        with self.assertRaisesRegex(mlm.UserError, "head"):
            headless.fill("the [MASK]")
        with self.assertRaisesRegex(mlm.UserError, "head"):
            headless.evaluate(toy_run.texts()[1])


class JoiningTest(parameterized.TestCase):
    @parameterized.parameters("wordpiece", "bpe", "sentencepiece")
    def test_the_filled_text_has_the_words_that_the_pieces_spell(self, kind):
        tokenizer = samples.trained(kind)
        for token in np.flatnonzero(tokenizer.is_text).tolist():
            if (word := tokenizer.surface(token).strip()).isalpha() and word.isascii():
                for before in ("kalo ", "kalo", "kalo  "):
                    expected = tokenizer.decode([*tokenizer.encode("kalo").ids, token])
                    self.assertEqual(joined(tokenizer, before, token, word).split(), expected.split())

    def test_punctuation_and_the_start_of_a_line_stay_as_typed(self):
        tokenizer = samples.trained("wordpiece")
        (stop,), (ka, *_) = tokenizer.encode(".").ids, tokenizer.encode("ka").ids
        self.assertEqual(joined(tokenizer, "kalo", stop, "."), "kalo.")
        for before in ("", "(", "中"):
            self.assertEqual(joined(tokenizer, before, ka, "ka"), f"{before}ka")
        tokenizer = samples.trained("bpe")
        self.assertEqual(joined(tokenizer, "kalo\n", tokenizer.encode("k").ids[0], "k"), "kalo\nk")

    def test_fill_joins_a_later_piece_to_the_word_before(self):
        (candidates,) = model().fill("the cat [MASK] on", top=10_000)
        texts = {model().tokenizer.piece(each.id): each.text for each in candidates}
        self.assertEqual((texts["##s"], texts["meows"]), ("the cats on", "the cat meows on"))


if __name__ == "__main__":
    absltest.main()
