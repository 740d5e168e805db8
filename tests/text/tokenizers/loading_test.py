import json

import sentencepiece
import tokenizers
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers import KINDS, load_tokenizer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.samples import pieces, scratch, sentencepiece_model, trained

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "the", "cat", "##s"]


class LoadingTest(parameterized.TestCase):
    def write(self, name, content):
        path = scratch(self) / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def test_vocab_txt_from_windows_reads_like_the_clean_one(self):
        clean = load_tokenizer(self.write("vocab.txt", "\n".join(VOCABULARY)))
        windows = load_tokenizer(self.write("vocab.txt", "\ufeff" + "\r\n".join(VOCABULARY) + "\r\n\r\n"))
        self.assertEqual(windows.fingerprint, clean.fingerprint)
        self.assertEqual(windows.encode("The cats").ids, [6, 7, 8])
        self.assertEqual(windows.is_text.tolist(), [False] * 6 + [True] * 3)

    def test_odd_lines_of_vocab_txt_keep_later_ids_in_place(self):
        tokenizer = load_tokenizer(self.write("vocab.txt", "\n".join([*VOCABULARY, "\u2028", "cat", "dog"])))
        self.assertEqual(tokenizer.encode("cat dog").ids, [10, 11])

    def test_a_cased_vocabulary_without_settings_is_not_lower_cased(self):
        tokenizer = load_tokenizer(self.write("vocab.txt", "\n".join([*VOCABULARY, "The"])))
        self.assertEqual(tokenizer.encode("The the").ids, [9, 6])

    def test_saved_truncation_and_padding_are_switched_off(self):
        path = scratch(self) / "tokenizer.json"
        trained("wordpiece").export(path.parent, max_length=8, token_types=False)
        engine = tokenizers.Tokenizer.from_file(str(path))
        engine.enable_truncation(4)
        engine.enable_padding(length=4)
        engine.save(str(path))
        self.assertEqual(load_tokenizer(path).encode_batch(["cat " * 9, "cat"])[1].tolist(), [9, 1])

    @parameterized.parameters("unigram", "bpe")
    def test_a_plain_sentencepiece_model_keeps_its_ids_and_gains_a_mask(self, model_type):
        model = sentencepiece_model(model_type=model_type)
        tokenizer = load_tokenizer(self.write("mine.model", model))
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        for text in AWKWARD_TEXTS:
            self.assertEqual(tokenizer.encode(text).ids, processor.encode(text))
        self.assertEqual(pieces(tokenizer, [150, 151]), ["[PAD]", "[MASK]"])
        self.assertEqual(tokenizer.encode_query("The cat [MASK]").ids, [*processor.encode("The cat"), 151])

    @parameterized.parameters({"treat_whitespace_as_suffix": True}, {"split_by_whitespace": False})
    def test_word_starts_that_cannot_be_found_are_refused(self, **options):
        tokenizer = load_tokenizer(self.write("mine.model", sentencepiece_model(**options)))
        with self.assertRaisesRegex(UserError, "where words start"):
            tokenizer.starts_word.any()

    @parameterized.parameters(
        ("vocab.txt", b"", "empty"),
        ("vocab.txt", b"Just some\nprose.", "one piece a line"),
        ("vocab.txt", b"[UNK]\ncaf\xe9", "not UTF-8"),
        ("vocab.json", b'{"a": 0}', "no merges.txt"),
        ("vocab.json", b"[1]", "pieces to ids"),
        ("tokenizer.json", b'{"model": {', "not valid JSON"),
        ("tokenizer.json", b"[]", "no tokenizer model"),
        ("tokenizer.json", b'{"model": {}}', "'vocab' is missing"),
        ("spiece.model", b"version https://git-lfs", "no SentencePiece model"),
        ("weights.bin", b"abc", "no known kind"),
    )
    def test_a_damaged_file_is_refused_by_name(self, name, content, reason):
        with self.assertRaisesRegex(UserError, f"{name}.*{reason}"):
            load_tokenizer(self.write(name, content))

    def test_a_sentencepiece_model_cut_short_is_refused(self):
        model = sentencepiece_model()
        for length in (*range(1, 60), len(model) // 2, len(model) - 1):
            with self.assertRaisesRegex(UserError, "cut short"):
                load_tokenizer(self.write("mine.model", model[:length]))

    def test_a_missing_tokenizer_is_refused(self):
        with self.assertRaisesRegex(UserError, "holds no tokenizer"):
            load_tokenizer(scratch(self))
        with self.assertRaisesRegex(UserError, "no tokenizer at"):
            load_tokenizer(scratch(self) / "absent")

    @parameterized.parameters(*KINDS)
    def test_another_format_version_is_refused(self, kind):
        directory = scratch(self)
        trained(kind).save(directory)
        (path,) = directory.iterdir()
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 99}))
        with self.assertRaisesRegex(UserError, "format version 99"):
            load_tokenizer(directory)


if __name__ == "__main__":
    absltest.main()
