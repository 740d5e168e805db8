import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
from unittest import mock

import hypothesis
import pyarrow.parquet
from absl.testing import absltest, parameterized
from hypothesis import strategies

from mlm.errors import UserError
from mlm.text import digests
from mlm.text.corpus import Corpus
from mlm.text.readers import plain
from mlm.text.readers.streams import zstd
from tests.shared_data import shared
from tests.text.folders import FolderTest

TEXTS = ["The café opened, in May.", 'It sold "good" bread; and more.', "The third is short."]
LINES = "\n".join(TEXTS) + "\n"
COMPRESSORS = [
    (".gz", gzip.compress),
    (".bz2", bz2.compress),
    (".xz", lzma.compress),
    (".zst", zstd.compress),
]

quick = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)


def table(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def reviews(**options):
    return table([("id", "review"), *enumerate(TEXTS)], **options)


class FilesTestCase(FolderTest):
    def read(self, name, content, **options):
        return list(Corpus.find(self.write(name, content), **options).documents())


class FindingTest(FilesTestCase):
    def names(self, source):
        return [path.relative_to(self.folder).as_posix() for path in Corpus.find(source).files]

    def test_a_directory_gives_its_text_files_in_order_and_names_the_rest(self):
        for name in ["b.txt", "a/z.TXT", "README.md", ".hidden.txt", ".git/x.txt"]:
            self.write(name, "words")
        self.write("void.txt", "")
        (self.folder / "a/loop").symlink_to(self.folder)
        with self.assertLogs("mlm", "WARNING") as logs:
            self.assertEqual(self.names(str(self.folder)), ["a/z.TXT", "b.txt"])
        self.assertRegex(" ".join(logs.output), "README.md.*void.txt")

    def test_globs_and_lists_give_each_file_once(self):
        last, *_ = [self.write(name, "words") for name in ["wiki_02", "wiki_00", "wiki_01"]]
        self.assertEqual(self.names(f"{last}, {self.folder}/wiki_*"), ["wiki_02", "wiki_00", "wiki_01"])

    @parameterized.parameters("a,b.txt", "a[1].txt", "*.txt")
    def test_a_real_name_wins_over_a_list_or_glob(self, name):
        self.write("a1.txt", "words")
        self.assertEqual(self.names(self.write(name, "words")), [name])

    @parameterized.parameters(
        ("missing.txt", "missing.txt does not exist"),
        ("*.csv", "no file matches"),
        ("void.txt", "void.txt is empty"),
        ("blank.txt.gz", "holds no text"),
        ("pictures", "holds no text in files that end in .txt"),
        ("book.pdf", "convert it first"),
        ("pipe", "not a regular file"),
    )
    def test_what_is_missing_or_empty_is_refused_at_once(self, name, message):
        self.write("void.txt", "")
        self.write("blank.txt.gz", gzip.compress(b" \n\n"))
        self.write("pictures/cat.png", "x")
        self.write("book.pdf", "x")
        os.mkfifo(self.folder / "pipe")
        with self.assertRaisesRegex(UserError, message):
            Corpus.find(str(self.folder / name))

    @parameterized.parameters(
        ({"documents": "lines"}, "data.documents=lines .* did you mean line"),
        ({"encoding": "base64"}, "data.encoding=base64"),
    )
    def test_a_bad_option_is_named(self, options, message):
        with self.assertRaisesRegex(UserError, message):
            self.read("a.txt", LINES, **options)


class PlainTextTest(FilesTestCase):
    @parameterized.parameters("\n", "\r\n", "\r")
    def test_only_newlines_end_a_line(self, newline):
        lines = ["one\u2028two", "three\u2029four", "five\fsix\x85seven"]
        self.assertEqual(self.read("a.txt", newline.join(lines) + newline), lines)

    @parameterized.parameters(
        ("line", ["a", "b", "c"]),
        ("paragraph", ["a\nb", "c"]),
        ("auto", ["a\nb", "c"]),
        ("file", ["a\nb\n\n\nc"]),
    )
    def test_layouts(self, layout, expected):
        self.assertEqual(self.read("a.txt", "\na \nb\n \n\nc", documents=layout), expected)

    def test_blank_lines_around_the_text_do_not_make_paragraphs_and_the_choice_is_said_once(self):
        with self.assertLogs("mlm") as logs:
            self.assertEqual(self.read("a.txt", f"\n{LINES}\n\n"), TEXTS)
        self.assertLen(logs.output, 1)
        self.assertIn("--config.data.documents=line", logs.output[0])

    @parameterized.parameters("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
    def test_a_byte_order_mark_names_the_encoding(self, encoding):
        self.assertEqual(self.read("a.txt", f"\ufeff{LINES}".encode(encoding) * 2), TEXTS * 2)

    @parameterized.parameters(1, 2, 5000)
    def test_undecodable_bytes_are_located_and_the_cure_works(self, line):
        content = ("plain words\r\n" * (line - 1) + "café\r\nmore\r\n").encode("cp1252")
        with self.assertRaisesRegex(UserError, f"a.txt, line {line}: byte 0xe9 .*data.encoding=cp1252"):
            self.read("a.txt", content)
        self.assertEqual(self.read("a.txt", content, encoding="cp1252")[-2], "café")

    @quick
    @hypothesis.given(
        lines=strategies.lists(
            strategies.lists(strategies.text("abé", min_size=1, max_size=6)).map(" ".join)
        ),
        layout=strategies.sampled_from(list(plain.LAYOUTS)),
    )
    def test_long_documents_are_cut_between_words_and_lose_none(self, lines, layout):
        corpus = Corpus.find(self.write("a.txt", "\n".join(["start", *lines])), documents=layout)
        whole, joined = list(corpus.documents()), []
        with mock.patch.object(plain, "PART_CHARACTERS", 12):
            for text, continues in corpus.parts_of(corpus.files[0], plain.ReadStats()):
                self.assertBetween(len(text), 1, 12)
                joined.append((joined.pop() if continues else []) + text.split())
        self.assertEqual(joined, [document.split() for document in whole])

    def test_a_giant_record_without_spaces_comes_in_parts(self):
        documents = self.read("a.jsonl", json.dumps({"text": "字" * 2_500_000}, ensure_ascii=False))
        self.assertEqual([len(document) for document in documents], [1_000_000, 1_000_000, 500_000])

    def test_wikipedia_has_its_published_counts(self):
        documents = list(Corpus.find(str(shared("text/valid.txt.gz"))).documents())
        self.assertLen(documents, 66)


@parameterized.parameters(COMPRESSORS)
class CompressionTest(FilesTestCase):
    def test_every_member_of_an_archive_is_read(self, suffix, compress):
        self.assertEqual(self.read(f"a.txt{suffix.upper()}", compress(LINES.encode()) * 3), TEXTS * 3)

    def test_an_archive_cut_anywhere_is_an_error(self, suffix, compress):
        member = compress(LINES.encode())
        for length in [*range(1, len(member), 3), *range(len(member) + 1, 2 * len(member), 3)]:
            with self.assertRaisesRegex(UserError, "damaged, cut short"):
                self.read(f"a.txt{suffix}", (member * 2)[:length])

    def test_a_damaged_later_member_is_an_error(self, suffix, compress):
        later = compress(random.Random(0).randbytes(300_000).hex().encode())
        with self.assertRaisesRegex(UserError, "damaged, cut short"):
            self.read(f"a.txt{suffix}", compress(LINES.encode()) + b"oops" + later[4:])


class ColumnsTest(FilesTestCase):
    @parameterized.named_parameters(
        ("jsonl", "a.jsonl", "\n\n".join(json.dumps({"title": "A b", "text": text}) for text in TEXTS)),
        ("json_strings", "a.json", "\n".join(map(json.dumps, TEXTS))),
        ("csv", "a.CSV", reviews()),
        ("marked", "a.csv", "\ufeff" + reviews(quoting=csv.QUOTE_ALL)),
        ("semicolons", "a.csv", reviews(delimiter=";")),
        ("pipes", "a.csv", reviews(delimiter="|")),
        ("separator_hint", "a.csv", "sep=;\n" + reviews(delimiter=";")),
        ("title", "a.csv", "Our reviews\n\n" + reviews()),
        ("padded_title_and_empty_rows", "a.csv", "Our reviews,\n,\n" + reviews() + ",\n\n"),
        (
            "grouped_header",
            "a.csv",
            "A,,B,\n" + table([("a", "b", "c", "d"), *[(1, t, 2, 3) for t in TEXTS]]),
        ),
        ("header_again", "a.csv", reviews() + "id,review\n"),
        ("no_header", "a.csv", table(enumerate(TEXTS))),
        ("data_frame_index", "a.csv", table([("", "Text"), *enumerate(TEXTS)])),
        ("one_unquoted_column", "a.csv", f"TEXT\n{LINES}"),
        ("quoted_tsv", "a.tsv", reviews(delimiter="\t")),
        ("literal_tsv", "a.tsv", "sentence\tlabel\n" + LINES.replace("\n", "\t1\n")),
    )
    def test_every_form_gives_the_same_documents(self, name, content):
        self.assertEqual(self.read(name, content), TEXTS)

    def test_parquet_is_read_across_row_groups(self):
        path = self.folder / "a.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"n": range(4), "body": [*TEXTS, None]}), path, 2)
        self.assertEqual(list(Corpus.find(str(path)).documents()), TEXTS)
        with self.assertRaisesRegex(UserError, "a.parquet, row 1: column 'n' holds int"):
            Corpus.find(str(path), column="n")
        with self.assertRaisesRegex(UserError, "b.parquet is damaged"):
            self.read("b.parquet", path.read_bytes()[:-9])

    def test_the_column_found_is_said(self):
        with self.assertLogs("mlm") as logs:
            self.read("a.csv", reviews())
        self.assertIn("column 'review'", logs.output[0])

    def test_an_unclear_or_wrong_column_lists_those_present(self):
        content = "Question,Answer\nwho is it,it is me\n"
        for column in ["", "reply"]:
            with self.assertRaisesRegex(UserError, "'Question', 'Answer'; .* --config.data.column"):
                self.read("a.csv", content, column=column)
        self.assertEqual(self.read("a.csv", content, column="answer"), ["it is me"])

    @quick
    @hypothesis.given(
        texts=strategies.lists(
            strategies.text('ab ,;|\t"\n\u2028', min_size=1).filter(str.strip), min_size=1
        ),
        separator=strategies.sampled_from(",;|"),
    )
    def test_whatever_the_csv_module_writes_is_read_back(self, texts, separator):
        content = table([("id", "text"), *enumerate(texts)], delimiter=separator)
        self.assertEqual(self.read("a.csv", content), [text.strip() for text in texts])


class FingerprintTest(FilesTestCase):
    def fingerprint(self, name, content, **options):
        return Corpus.find(self.write(name, content), **options).fingerprint

    def test_names_and_dates_do_not_count(self):
        self.assertEqual(self.fingerprint("a.txt", LINES), self.fingerprint("moved/b.txt", LINES))

    def test_content_order_format_and_options_count(self):
        first, second = self.write("1.txt", "one"), self.write("2.txt", "two")
        fingerprints = [
            self.fingerprint("a.txt", "text\none"),
            self.fingerprint("a.txt", "text\nOne"),
            self.fingerprint("a.csv", "text\none"),
            self.fingerprint("a.csv", "text\none", column="text"),
            self.fingerprint("a.txt", "text\none", documents="file"),
            self.fingerprint("a.txt", "text\none", encoding="cp1252"),
            Corpus.find(f"{first},{second}").fingerprint,
            Corpus.find(f"{second},{first}").fingerprint,
        ]
        self.assertLen(set(fingerprints), len(fingerprints))

    def test_a_large_file_is_read_again_only_when_edited_even_if_its_date_is_kept(self):
        corpus = Corpus.find(self.write("a.txt", "words " * 200_000))
        (path,), status = corpus.files, corpus.files[0].stat()
        self.enter_context(mock.patch.object(digests, "SETTLING_SECONDS", -1))
        before = corpus.fingerprint
        with mock.patch.object(digests, "hash_content", side_effect=AssertionError):
            self.assertEqual(corpus.fingerprint, before)
        while path.stat().st_ctime_ns == status.st_ctime_ns:
            path.write_text("Words " * 200_000)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.assertNotEqual(corpus.fingerprint, before)


if __name__ == "__main__":
    absltest.main()
