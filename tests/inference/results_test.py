"""`predict --out`, read back by other libraries."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.readers.records import SheetCell, read_records
from mlm.text.writers import write_rows
from tests import task_models
from tests.toy_run import command

TEXTS = ["a cat", '=HYPERLINK("x")', "", "zwei\nzeilen, köln", "-5", "@a _x0041_"]


def read(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


class ResultsTest(parameterized.TestCase):
    def setUp(self):
        self.folder = Path(self.create_tempdir())

    def written(self, kind, name, content, out="out.jsonl"):
        (self.folder / name).write_text(content, encoding="utf-8")
        task_models.loaded(kind).write_predictions(self.folder / name, self.folder / out)
        return read(self.folder / out)

    @parameterized.parameters("csv", "tsv", "jsonl", "parquet", "xlsx")
    def test_each_row_has_its_columns_and_its_prediction(self, ending):
        lines = "".join(json.dumps({"code": f"00{n}", "text": text}) + "\n" for n, text in enumerate(TEXTS))
        rows = self.written("single", "in.jsonl", lines, f"out.{ending}")
        for n, (row, found) in enumerate(zip(rows, task_models.loaded("single").predict(TEXTS), strict=True)):
            self.assertEqual(list(row), ["code", "text", "prediction", "confidence"])
            self.assertEqual((row["code"], row["prediction"]), (f"00{n}", found.label))
            self.assertAlmostEqual(float(row["confidence"]), found.score, places=6)
        texts = [record.fields["text"] for record in read_records(self.folder / f"out.{ending}")]
        self.assertEqual(texts, ["'" * (ending in ("csv", "tsv") and x[:1] in ("=", "@")) + x for x in TEXTS])

    def test_a_workbook_keeps_its_numbers_and_dates_and_gets_no_formula(self):
        book, cells = openpyxl.Workbook(), ["=1+1 _x001B_", 12.5, datetime.datetime(2020, 1, 2), True, "007"]
        book.active.append(["text", "amount", "day", "paid", "code"])
        book.active.append(cells)
        book.active["A2"].data_type = "s"
        book.save(source := self.folder / "in.xlsx")
        task_models.loaded("single").write_predictions(source, out := self.folder / "out.xlsx")
        row = openpyxl.load_workbook(out).active[2]
        self.assertEqual([cell.value for cell in row[:5]], cells)
        self.assertEqual([cell.data_type for cell in row], [*"sndbssn"])

    def test_a_tagger_gives_a_row_for_each_entity(self):
        texts = ["ab cd ef gh", "", "the quick brown fox 12"]
        rows = self.written("tag", "in.csv", "id,text\n" + "".join(f"{n},{x}\n" for n, x in enumerate(texts)))
        found = enumerate(task_models.loaded("tag").predict(texts))
        expected = [(str(n), x.text, x.label) for n, tags in found for x in tags.entities]
        self.assertNotEmpty(expected)
        self.assertEqual([(row["id"], row["entity"], row["prediction"]) for row in rows], expected)
        self.assertTrue(all(row["text"][row["start"] : row["end"]] == row["entity"] for row in rows))

    def test_inputs_that_are_not_one_record_each(self):
        rows = self.written("tag", "in.conll", "ab\tO\ncd\tO\nef\tO\ngh\tO\n\nthe\tO\nquick\tO\nfox\tO\n")
        self.assertContainsSubset({row["text"] for row in rows}, {"ab cd ef gh", "the quick fox"})
        questions = [{"id": name, "question": f"{name}?"} for name in "xy"]
        squad = json.dumps({"data": [{"paragraphs": [{"context": "ab cd", "qas": questions}]}]})
        rows = self.written("answer", "in.json", squad)
        self.assertEqual([(row["id"], row["context"]) for row in rows], [("x", "ab cd"), ("y", "ab cd")])

    def test_an_earlier_prediction_and_a_late_column_are_kept(self):
        rows = self.written(
            "number", "in.jsonl", '{"text": "a", "prediction": 1}\n{"text": "b", "late": 2}\n'
        )
        self.assertEqual([(row["input_prediction"], row["late"]) for row in rows], [(1, None), (None, 2)])

    def test_a_parquet_column_of_several_types_becomes_text(self):
        rows = [{"a": 1, "b": 1, "c": {}}] * 1_100 + [{"a": 1.5, "b": "x", "c": {}}]
        write_rows(out := self.folder / "a.parquet", rows)
        self.assertEqual(read(out)[-2:], [{"a": 1.0, "b": "1", "c": "{}"}, {"a": 1.5, "b": "x", "c": "{}"}])

    @parameterized.parameters(
        ([datetime.datetime(2024, 1, 1), 5], ["2024-01-01 00:00:00", "5"]),
        ([1.5, True], ["1.5", "True"]),
        ([2**60 + 1] * 1_024 + [0.5], [str(2**60 + 1)] * 1_024 + ["0.5"]),
        ([SheetCell(3), SheetCell(None), SheetCell(4.5)], [3, None, 4.5]),
    )
    def test_parquet_changes_no_value_to_fit_a_type(self, values, expected):
        write_rows(out := self.folder / "a.parquet", ({"a": value} for value in values))
        self.assertEqual([row["a"] for row in read(out)], expected)

    def test_a_text_that_a_cell_would_cut_is_refused(self):
        with self.assertRaisesRegex(UserError, "'text' in row 2 .*32,767"):
            write_rows(self.folder / "a.xlsx", [{"text": "a"}, {"text": "a" * 40_000}])
        self.assertEmpty(list(self.folder.iterdir()))

    def test_only_earlier_predictions_are_replaced(self):
        for name in ("in.csv", "mine.csv"):
            (self.folder / name).write_text("text\na cat\n")

        def predict(out, data="in.csv"):
            flags = f"--data={self.folder / data}", f"--out={self.folder / out}"
            return command("predict", f"--model={task_models.saved('single')[0]}", *flags)

        self.assertEqual([predict("out.csv").status for _ in range(2)], [0, 0])
        self.assertIn("among the inputs", predict("out.csv", data="out.csv").err)
        (self.folder / "out.csv").write_text((self.folder / "out.csv").read_text().replace("cat", "dog"))
        for name in ("mine.csv", "out.csv"):
            self.assertIn("was not written here or has been edited", predict(name).err)
        self.assertIn("ends in one of", predict("out.txt").err)
        self.assertEqual((self.folder / "mine.csv").read_text(), "text\na cat\n")


if __name__ == "__main__":
    absltest.main()
