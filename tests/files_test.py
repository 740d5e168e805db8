import importlib.util
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from absl.testing import absltest

from mlm import files
from mlm.errors import UserError
from tests import buckets

WRITER = """
import pathlib, sys
from mlm import files

with files.atomically(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("whole")
    print(flush=True)
    sys.stdin.read()
"""


class SweepTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.create_tempdir())

    def writer(self, name):
        command = [sys.executable, "-c", WRITER, self.folder / name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, cwd=Path(files.__file__).parents[1], **pipes))
        process.stdout.readline()
        return process

    def kill_a_writer(self):
        (killed := self.writer("killed")).kill()
        self.assertEqual(killed.wait(), -signal.SIGKILL)

    def test_the_next_write_sweeps_a_killed_writers_draft_and_nothing_else(self):
        (self.folder / ".download.1234abcd.partial").write_text("mine")
        live = self.writer("live")
        self.kill_a_writer()
        self.assertLen(list(self.folder.iterdir()), 3)
        files.write_json(self.folder / "next", 1)
        live.communicate()
        self.assertEqual((self.folder / "live").read_text(), "whole")
        self.assertCountEqual(
            [path.name for path in self.folder.iterdir()], [".download.1234abcd.partial", "live", "next"]
        )

    def test_another_hosts_draft_is_kept_for_a_day(self):
        self.kill_a_writer()
        with mock.patch("socket.gethostname", return_value="another"):
            files.sweep(self.folder)
            self.assertLen(list(self.folder.iterdir()), 1)
            with mock.patch("time.time", return_value=time.time() + 90_000):
                files.sweep(self.folder)
        self.assertEmpty(list(self.folder.iterdir()))

    def test_a_file_system_without_locks_is_written_to(self):
        with mock.patch("filelock.FileLock.acquire", side_effect=OSError("No locks available")):
            files.write_json(self.folder / "a.json", 1)
        self.assertEqual(list(self.folder.iterdir()), [self.folder / "a.json"])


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
