from absl.testing import absltest, parameterized
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import BertPreTokenizer

from mlm.tasks.tag.words import split_words


class WordsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("東京タワーA1", ["東", "京", "タ", "ワ", "ー", "A1"]),
        ("हिन्दी भाषा।", ["हिन्दी", "भाषा", "।"]),
        ("서울에 cafe\u0301", ["서울에", "cafe\u0301"]),
        ("ok👩🏽\u200d💻🎉", ["ok", "👩🏽\u200d💻", "🎉"]),
        (" \t", []),
    )
    def test_marks_stay_with_their_letters(self, text, words):
        self.assertEqual([text[start:end] for start, end in split_words(text)], words)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.text("abÉя19 \t\n\u00a0.,'-_$+«—"))
    def test_alphabetic_text_splits_as_for_bert(self, text):
        self.assertEqual(split_words(text), [span for _, span in BertPreTokenizer().pre_tokenize_str(text)])


if __name__ == "__main__":
    absltest.main()
