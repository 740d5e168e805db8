from pathlib import Path
from unittest import mock

import openpyxl
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.readers import records
from mlm.text.readers.records import read_records
from mlm.text.readers.streams import ReadStats
from tests.shared_data import shared


class RecordsTest(parameterized.TestCase):
    def read(self, name, content, stats=None):
        return list(
            read_records(Path(self.create_tempdir().create_file(name, content).full_path), stats=stats)
        )

    def test_records_know_the_line_they_start_on(self):
        stats = ReadStats()
        rows = self.read("a.csv", 'Title\nid,text\n1,"two\r\nlines, here"\n\n2,last\n', stats)
        self.assertEqual(
            [(row.line, row.fields) for row in rows],
            [(3, {"id": "1", "text": "two\nlines, here"}), (6, {"id": "2", "text": "last"})],
        )
        self.assertEqual(stats.dropped, {"rows above the header": 1, "blank lines": 1})

    @parameterized.parameters(
        ("Exported,2024-05-01\n\nid,text\n1,a b\n", [{"id": "1", "text": "a b"}]),
        ("Exported,2024-05-01\nid,text\n1,a b\n", [{"id": "1", "text": "a b"}]),
        ("Our survey\nNr;Antwort\n1;Gut, danke\n", [{"Nr": "1", "Antwort": "Gut, danke"}]),
        (
            'review\nSlow, but fair\n""\nWarm, dry\n',
            [{"review": x} for x in ("Slow, but fair", "", "Warm, dry")],
        ),
        ("Antwort;Note\n" + "Gut, danke;1\n" * 2, [{"Antwort": "Gut, danke", "Note": "1"}] * 2),
        ("0,1\nso good,yes\n", [{"0": "so good", "1": "yes"}]),
        ("so good,yes\nquite fine,yes\n", [{"1": "so good", "2": "yes"}, {"1": "quite fine", "2": "yes"}]),
        ("It was a long day.\nrest\n", [{"1": "It was a long day."}, {"1": "rest"}]),
    )
    def test_no_row_is_lost_or_added_around_the_header(self, content, expected):
        self.assertEqual([row.fields for row in self.read("a.csv", content)], expected)

    def test_a_first_row_that_could_be_either_is_refused_until_a_column_is_set(self):
        path = Path(self.create_tempdir().create_file("a.csv", "Late\nnever came\nbroken box\n").full_path)
        with self.assertRaisesRegex(UserError, "not clear whether the row 'Late' is the header"):
            list(read_records(path))
        self.assertLen(list(read_records(path, wanted=["1"])), 3)
        self.assertLen(list(read_records(path, wanted=["late"])), 2)

    @parameterized.parameters(
        "Timestamp,How was your stay with us?\n2024/05/01 9:00 AM,Fine.\n2024/05/02 8:00 PM,Too loud.\n",
        "What did you think of it?,Would you come again?\n" + "It was fine.,yes\n" * 3,
        "Source:,Zendesk\nNr,Antwort\n1,Das war gut.\n2,Das war schlecht.\n",
        "Exportiert:,Zendesk\nNr,Antwort\n1,Das war gut.\n2,Das war schlecht.\n",
        "Feedback\nNr,Antwort\n1,Das war gut.\n2,Das war schlecht.\n",
        "It was fine.,praise\nComment,feedback\nIt was lovely.,praise\n",
    )
    def test_a_doubtful_header_is_refused(self, content):
        with self.assertRaisesRegex(UserError, "not clear whether the row .*--config.data.column=NAME"):
            self.read("a.csv", content)

    @parameterized.parameters(
        ("Superb,odd\nIt was fine.,usual\nIt was dull.,usual\nIt was long.,usual\n", ["1"], 4),
        ("It was fine.,praise\nComment,feedback\nIt was lovely.,praise\n", ["1"], 3),
        ("Feedback\nIt was fine.\n", ["1"], 2),
        ("Antwort,Note\nDas war gut.,1\n", ["1"], 1),
        ("text,verdict\nIt was fine.,praise\n", ["1"], 1),
        ("It was fine.,feedback\nIt broke at once.,bug\n", [], 2),
        ("Source:,Zendesk\nNr,Antwort\n1,Das war gut.\n", ["Antwort"], 1),
        ("text,label\nIt was fine.,a\nText,Label\nIt was dull.,b\n", [], 2),
    )
    def test_records_and_headers_are_told_apart(self, content, wanted, count):
        path = Path(self.create_tempdir().create_file("a.csv", content).full_path)
        self.assertLen(list(read_records(path, wanted=wanted)), count)

    def test_a_legend_is_never_read_in_place_of_a_longer_sheet(self):
        book, path = openpyxl.Workbook(), Path(self.create_tempdir().full_path) / "a.xlsx"
        sheet, stats = book.create_sheet("Data"), ReadStats()
        for row in (["label", "description"], [1, "Very good."]):
            book.active.append(row)
        for row in (["Antwort", "Note"], ["Das war gut.", 1], ["Das war schlecht.", 5]):
            sheet.append(row)
        book.save(path)
        with self.assertRaisesRegex(UserError, "tables on the sheets 'Sheet', 'Data'"):
            list(read_records(path))
        book.active.delete_rows(1)
        book.save(path)
        self.assertLen(list(read_records(path, wanted=["Antwort"], stats=stats)), 2)
        self.assertEqual(stats.dropped, {"sheets other than 'Data'": 1})

    def test_a_workbook_reads_as_its_csv(self):
        book, path = openpyxl.Workbook(), Path(self.create_tempdir().full_path) / "a.xlsx"
        book.active.append(["Read this first."])
        sheet = book.create_sheet("Data")
        for row in (["Exported", "May"], [], ["text", "label"], ["two\nlines", 1], [], [1840, 2.5], ["=A1"]):
            sheet.append(row)
        sheet["A7"].data_type = "s"
        book.save(path)
        as_csv = self.read("a.csv", 'text,label\n"two\nlines",1\n1840,2.5\n=A1,\n')
        self.assertEqual([row.fields for row in read_records(path)], [row.fields for row in as_csv])
        self.assertEqual([row.line for row in read_records(path)], [4, 6, 7])
        book.copy_worksheet(sheet)
        book.save(path)
        with self.assertRaisesRegex(UserError, "tables on the sheets 'Data', 'Data Copy'"):
            list(read_records(path))
        path.write_bytes(path.read_bytes()[:-200])
        with self.assertRaisesRegex(UserError, "a.xlsx is damaged"):
            list(read_records(path))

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
        ("a.csv", 'id,text\n1,"Open\n2,swallowed\n3,a disk of 5"\n', "line 2: a quote.*joins 3 lines"),
        ("a.csv", 'text\n"Hi," he said\n', r"line 2: a quote .*\(text follows it\)"),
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
