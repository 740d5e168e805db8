import functools
from unittest import mock

import hypothesis
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

from mlm.errors import UserError
from mlm.tasks.predictor import chunks
from mlm.tasks.tag.words import split_words
from mlm.text.readers.examples import Document
from mlm.text.tokenizers import KINDS, base, load_tokenizer, truncation
from mlm.text.tokenizers.truncation import leading_ids
from tests import toy_run
from tests.text.tokenizers.huggingface_test import SENTENCEPIECE_FAMILIES
from tests.text.tokenizers.samples import any_text, corpus, quickly, sentencepiece_model, trained

ALL_KINDS = (*KINDS, "added words", "t5", "deberta-v2")

runs = st.builds(
    str.__mul__,
    st.sampled_from([" ", "\n", "\0", "\x01", "\u0301", "a", "ka", "0", "中", "ก", "ka lo ", "\ud800"]),
    st.sampled_from([1, 99, 101, 300, 1_100, 2_500]),
)
prose = st.integers(1, 1_500).map(lambda size: " ".join(corpus()[:3])[:size])
long_text = st.lists(st.one_of(runs, runs, prose, any_text), min_size=3, max_size=7).map("".join)


@functools.cache
def tokenizer_of(kind):
    if kind in KINDS:
        return trained(kind)
    if kind == "added words":
        return trained("sentencepiece").with_words(["ka lo", "zzz"])
    name, options = SENTENCEPIECE_FAMILIES[kind]
    (file := toy_run.scratch() / name).write_bytes(sentencepiece_model(**options))
    return load_tokenizer(file)


class TruncationTest(parameterized.TestCase):
    @parameterized.parameters(*ALL_KINDS)
    def test_the_ids_are_the_first_of_the_whole_text(self, kind):
        tokenizer = tokenizer_of(kind)

        @hypothesis.settings(quickly, max_examples=25)
        @hypothesis.given(st.lists(long_text, max_size=2), st.sampled_from([1, 7, 150]))
        def check(texts, limit):
            found = [ids.tolist() for ids in leading_ids(tokenizer, texts, limit)]
            self.assertEqual(found, [tokenizer.encode(text).ids[:limit] for text in texts])

        check()

    @parameterized.parameters(*ALL_KINDS)
    def test_the_tokenizer_never_holds_much_of_a_long_text(self, kind):
        tokenizer, size, word = tokenizer_of(kind), 40_000, 1_000
        texts = [f"ka{run * (size // len(run))}lo mi" for run in (" ", "\x01", "ก", "lo ", "ter" + " " * 900)]
        expected = [tokenizer.encode(text).ids[:20] for text in texts]
        self.enter_context(mock.patch.object(truncation, "LONGEST_WORD", word))
        self.enter_context(mock.patch.object(base, "MAX_CHARACTERS", size // 2))
        batches = self.enter_context(
            mock.patch.object(tokenizer, "encode_batch", wraps=tokenizer.encode_batch)
        )
        self.assertEqual([ids.tolist() for ids in leading_ids(tokenizer, texts, 20)], expected)
        self.assertLess(max(len(text) for call in batches.call_args_list for text in call.args[0]), size / 2)

    def test_a_space_among_deleted_characters_still_ends_its_word(self):
        tokenizer = tokenizer_of("t5")
        for deleted in (700, 1_300, 5_000):
            text = "ka" + "\x01" * deleted + " " + "\x01" * deleted + "lo mi " * 200
            with mock.patch.object(truncation, "LONGEST_WORD", 500):
                self.assertEqual(
                    next(leading_ids(tokenizer, [text], 5)).tolist(), tokenizer.encode(text).ids[:5]
                )

    @parameterized.parameters(*KINDS)
    def test_a_text_that_would_be_encoded_whole_has_a_limit(self, kind):
        tokenizer, text = trained(kind), "kalo " * 1_000_001
        whole = tokenizer.encode, tokenizer.encode_query, split_words
        for encode in (*whole, lambda x: tokenizer.encode_all(["a", x])):
            with self.assertRaisesRegex(UserError, "begins 'kalo .* 5,000,005 characters.* 5,000,000; split"):
                encode(text)

    @parameterized.parameters(*KINDS)
    def test_the_size_of_a_batch_changes_nothing(self, kind):
        tokenizer, texts = trained(kind), [*corpus()[:5], ""]
        expected = [tokenizer.encode(text) for text in texts]
        with mock.patch.object(base, "BATCH_CHARACTERS", 1_000):
            self.assertEqual(tokenizer.encode_all(texts), expected)
            found = [ids.tolist() for ids in leading_ids(tokenizer, texts, 9)]
        self.assertEqual(found, [each.ids[:9] for each in expected])

    def test_long_texts_are_held_a_few_at_a_time(self):
        long = "a" * 8_000_000
        for example in (long, Document("1", long), ((long, "b"), None)):
            self.assertEqual([len(chunk) for chunk in chunks([example] * 7)], [3, 3, 1])
        self.assertEqual([len(chunk) for chunk in chunks("abcde", 2)], [2, 2, 1])


if __name__ == "__main__":
    absltest.main()
