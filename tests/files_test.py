import importlib.util
import subprocess
import sys
from pathlib import Path
from unittest import mock

from absl.testing import absltest

from mlm import files
from mlm.errors import UserError
from tests import buckets


class BucketTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.root = self.enter_context(buckets.fake())
        self.bucket = files.user_path("gs://bucket/run")

    def test_a_directory_goes_there_and_comes_back(self):
        with files.atomically(self.bucket / "words") as draft:
            (draft / "more").mkdir(parents=True)
            (draft / "more" / "a.txt").write_text("é")
            self.assertFalse(self.bucket.exists())
        self.assertEqual((self.root / "bucket/run/words/more/a.txt").read_text(), "é")
        with files.on_disk(self.bucket / "words") as local:
            self.assertEqual(Path(local, "more", "a.txt").read_text(), "é")
        self.assertFalse(local.exists())

    def test_a_failed_write_leaves_the_old_file(self):
        files.write_json(path := self.bucket / "a.json", [1])
        with self.assertRaises(KeyboardInterrupt), files.atomically(path) as draft:
            draft.write_text("[2")
            raise KeyboardInterrupt
        self.assertEqual(files.read_json(path), [1])

    def test_a_missing_file_and_a_refusal_are_named(self):
        with self.assertRaisesRegex(UserError, "cannot read gs://bucket/run/a.json: No such file"):
            files.read_json(self.bucket / "a.json")
        with (
            mock.patch.object(type(self.bucket), "open", side_effect=Exception("Anonymous\ncaller, 401")),
            self.assertRaisesRegex(UserError, "cannot write gs://bucket/run/a.json: Anonymous caller, 401"),
        ):
            files.write_json(self.bucket / "a.json", [])

    def test_a_missing_client_or_bucket_name_is_named(self):
        with (
            mock.patch.object(importlib.util, "find_spec", return_value=None),
            self.assertRaisesRegex(UserError, "pip install s3fs"),
        ):
            files.user_path("s3://bucket/text")
        with self.assertRaisesRegex(UserError, "names no bucket"):
            files.user_path("gs:///text")

    def test_local_paths_import_no_client(self):
        script = (
            "import sys, mlm.files; mlm.files.user_path('~'); print({'etils', 'fsspec'} & {*sys.modules})"
        )
        shown = subprocess.check_output([sys.executable, "-c", script], cwd=Path(files.__file__).parents[1])
        self.assertEqual(shown.strip(), b"set()")


if __name__ == "__main__":
    absltest.main()
