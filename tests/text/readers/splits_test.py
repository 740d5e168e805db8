from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.readers.sources import find_files
from mlm.text.readers.splits import training_files
from tests.text.folders import FolderTest


class SplitsTest(FolderTest):
    def trained_on(self, names, train="", valid=""):
        for name in names:
            self.write(name, "text")
        source = ",".join(f"{self.folder}/{name}" for name in train.split(","))
        held_out = find_files(f"{self.folder}/{valid}") if valid else ()
        kept = training_files(source, find_files(source), held_out)
        return [path.relative_to(self.folder).as_posix() for path in kept]

    @parameterized.product(
        name=["valid.csv", "Dev.TSV", "test.jsonl.gz", "wiki.val.txt", "validation-00001-of-00002.parquet"],
        train=["", "*"],
    )
    def test_a_dev_or_test_file_is_left_out(self, name, train):
        self.assertEqual(self.trained_on(["a.txt", name], train), ["a.txt"])

    def test_so_is_such_a_directory_and_any_such_name_beside_a_training_set(self):
        names = ["de/test/0.txt", "de/train/0.txt", "en/dev_news.txt", "en/train_news.txt"]
        self.assertEqual(self.trained_on(names), ["de/train/0.txt", "en/train_news.txt"])

    def test_other_names_stay(self):
        names = ["contest.txt", "devices.txt", "more/train_and_dev.txt", "test_ban_treaty.txt"]
        self.assertEqual(self.trained_on(names), names)

    @parameterized.parameters("test/dev.txt", "test/dev*", "test/dev.txt,.")
    def test_one_that_is_asked_for_is_trained_on(self, train):
        self.assertIn("test/dev.txt", self.trained_on(["a.txt", "test/dev.txt"], train))

    def test_the_held_out_file_is_left_out_under_any_name(self):
        (self.folder / ".link").symlink_to(self.write("b.txt", "text"))
        self.assertEqual(self.trained_on(["a.txt"], valid=".link"), ["a.txt"])
        self.assertEqual(self.trained_on([], "a.txt,b.txt", valid="b.txt"), ["a.txt"])

    def test_nothing_left_is_refused(self):
        with self.assertRaisesRegex(UserError, "called a dev or test set"):
            self.trained_on(["dev.txt", "test.txt"])

    def test_a_workbook_is_read_only_if_asked_for_and_its_lock_never(self):
        names = ["a.csv", "a.xlsx", "~$a.xlsx"]
        for train, read in {"": "a.csv", "*": "a.csv", "*.xlsx": "a.xlsx", "a.xlsx": "a.xlsx"}.items():
            self.assertEqual(self.trained_on(names, train), [read])


if __name__ == "__main__":
    absltest.main()
