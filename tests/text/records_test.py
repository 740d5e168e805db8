from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text import records
from mlm.text.records import read_records
from mlm.text.streams import Tally
from tests.shared_data import shared


class RecordsTest(parameterized.TestCase):
    def read(self, name, content, tally=None):
        return list(
            read_records(Path(self.create_tempdir().create_file(name, content).full_path), tally=tally)
        )

    def test_records_know_the_line_they_start_on(self):
        tally = Tally()
        rows = self.read("a.csv", 'Title\nid,text\n1,"two\r\nlines, here"\n\n2,last\n', tally)
        self.assertEqual(
            [(row.line, row.fields) for row in rows],
            [(3, {"id": "1", "text": "two\nlines, here"}), (6, {"id": "2", "text": "last"})],
        )
        self.assertEqual(tally.dropped, {"rows above the header": 1, "blank lines": 1})
        self.assertEmpty(tally.doubts)

    def test_quotes_in_tsv_are_literal(self):
        texts = ['"Unclosed', '"Quoted"', '"Hi," he said', 'a disk of 5"']
        rows = self.read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
        self.assertEqual([row.fields["text"] for row in rows], texts)

    def test_a_huge_cell_is_read(self):
        (row,) = self.read("a.csv", f'id,text\n1,"{"word, " * 500_000}"\n')
        self.assertLen(row.fields["text"], 3_000_000)

    @parameterized.parameters(
        ("a.csv", 'id,text\n1,fine\n2,"stray\n3,more\n', "line 3: a quote"),
        ("a.csv", 'id,text\n1,"stray\n2,more\n3,"quoted, too"\n', "line 2: a quote"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3: expected 2 cells .* found 3"),
        ("a.csv", "id,text\n1,fine\n2\n", "line 3: expected 2 cells .* found 1"),
        ("a.csv", "text,text\none,two\n", "line 1: two columns are called 'text'"),
        ("a.jsonl", '{"text": "fine"}\n{"text": "cut', "line 2: not valid JSON"),
        ("a.json", '[{"text": "fine"}]', "line 1: not an object.*jq"),
        ("a.txt", "words", "has no columns"),
    )
    def test_a_malformed_record_is_located(self, name, content, message):
        with self.assertRaisesRegex(UserError, f"{name},? {message}"):
            self.read(name, content)

    def test_json_may_nest_deeply_but_not_endlessly(self):
        self.assertLen(self.read("a.jsonl", '{"a":' * 200 + "1" + "}" * 200), 1)
        with self.assertRaisesRegex(UserError, "line 1: the JSON is nested too deeply"):
            self.read("a.jsonl", '{"a":' * 1_000_000)

    @parameterized.parameters(
        ("a.jsonl", '"a"\n"' + "b" * 200 + '"'), ("a.csv", 'id,text\n1,"' + "b\n" * 200)
    )
    def test_an_oversized_record_is_refused(self, name, content):
        with (
            mock.patch.object(records, "MAX_RECORD_CHARACTERS", 100),
            self.assertRaisesRegex(UserError, "line 2: .*characters at most"),
        ):
            self.read(name, content)

    @parameterized.parameters(
        ("sst2/dev.tsv.gz", 872, "sentence"),
        ("rte/train.tsv.gz", 2490, "sentence2"),
        ("mrpc/train.tsv.gz", 3668, "Quality"),
    )
    def test_glue_files_have_their_published_sizes(self, name, count, column):
        self.assertLen([record.fields[column] for record in read_records(shared(name))], count)


if __name__ == "__main__":
    absltest.main()
