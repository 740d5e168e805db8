from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers.word_list import read_words
from tests.text.tokenizers.samples import scratch


class WordListTest(parameterized.TestCase):
    def setUp(self):
        self.directory = scratch(self)

    @parameterized.parameters("words.txt", "words", "words.lst", "a, b.txt")
    def test_words_come_from_a_file_of_any_name(self, name):
        (self.directory / name).write_bytes("\ufeffstent \r\n\r\n1,25-diol\r\nheart attack".encode())
        self.assertEqual(read_words(str(self.directory / name)), ["stent", "1,25-diol", "heart attack"])

    def test_words_come_between_commas(self):
        self.assertEqual(read_words("stent, mg/dL,Node.js,"), ["stent", "mg/dL", "Node.js"])
        self.assertEqual(read_words("mg/dL"), ["mg/dL"])
        self.assertEqual(read_words(""), [])

    @parameterized.parameters(
        ("absent.txt", None, "there is no file .*absent.txt"),
        ("absent", None, "there is no file .*absent"),
        ("words.txt", "\n", "words.txt holds no words"),
        ("words.txt", "stent\nangiogram\t12", r"line 2: 'angiogram\\t12' is not one word"),
        ("words.txt", "stent, angiogram", "line 1: 'stent, angiogram' is not one word"),
        ("words.csv", "word\nstent", "words.csv must be plain text"),
    )
    def test_a_file_that_is_no_list_of_words_is_refused(self, name, content, message):
        if content:
            (self.directory / name).write_text(content)
        with self.assertRaisesRegex(UserError, message):
            read_words(str(self.directory / name))


if __name__ == "__main__":
    absltest.main()
