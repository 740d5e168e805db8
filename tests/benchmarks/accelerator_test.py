import contextlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import psutil
from absl.testing import absltest

from benchmarks import offline
from benchmarks.jobs import FAILED, LATE, OK, Job, Results, run_jobs
from tests import toy_run
from tests.marks import slow

EXPECTED = [("first", OK), ("fails", FAILED), ("crashes", FAILED), ("hangs", LATE), ("waits", LATE)]


def fails(results):
    results.add("first", "1")
    raise RuntimeError("no | kernel\nhere")


def crashes(results):
    os._exit(7)


def hangs(results, note):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    note.write_text(str(child.pid))
    child.wait()


class JobsTest(absltest.TestCase):
    def test_what_fails_crashes_or_hangs_becomes_a_row_and_leaves_no_process(self):
        results, note = Results((folder := Path(self.create_tempdir())) / "results.md"), folder / "pid"
        results.start("A title")
        self.assertTrue(results.all_ok())
        run_jobs([Job("fails", fails, ()), Job("crashes", crashes, ())], results, 1, seconds=600)
        # The clock jumps to the deadline once the job has started its own process.
        with mock.patch("benchmarks.jobs.time") as clock:
            clock.time = lambda: results.began + 600 * (note.exists() and bool(note.read_text()))
            run_jobs([Job("hangs", hangs, (note,)), Job("waits", fails, ())], results, 1, seconds=600)
        rows = [line.strip("| ").split(" | ")[1:] for line in results.path.read_text().splitlines()[5:]]
        self.assertEqual([(row[0], row[2]) for row in rows], EXPECTED)
        self.assertEqual(rows[1][1], "RuntimeError: no / kernel here")
        self.assertFalse(results.all_ok())
        with contextlib.suppress(psutil.NoSuchProcess):
            left = psutil.wait_procs([psutil.Process(int(note.read_text()))], timeout=1)[1]
            self.assertEmpty([each for each in left if each.status() != psutil.STATUS_ZOMBIE])
        results.start("Another command")
        self.assertTrue(results.all_ok())
        self.assertIn("crashes", results.path.read_text())


class OfflineTest(absltest.TestCase):
    def test_only_the_wheels_that_this_python_lacks_are_unpacked(self):
        folder = Path(self.create_tempdir())
        for name in ("numpy", "left_behind"):
            with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{name}/__init__.py", "")
        with (
            mock.patch.object(offline, "_WHEELS", folder),
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "path", [*sys.path]),
        ):
            self.assertEqual(offline.use_wheels(folder / "site"), ["left_behind-1.0"])
            subprocess.run([sys.executable, "-c", "import left_behind"], check=True)
        self.assertEqual([each.name for each in (folder / "site").iterdir()], ["left_behind"])


@slow
class AcceleratorTest(absltest.TestCase):
    def test_the_command_checks_every_kernel_the_loss_and_training(self):
        out = Path(self.create_tempdir())
        line = [sys.executable, "benchmarks/accelerator.py", "--only=checks", "--workers=1", f"--out={out}"]
        done = subprocess.run(line, cwd=toy_run.ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertEqual((out / "results.md").read_text(), done.stdout)
        for check in ("pallas.*dropout", "cudnn", "splash", "loss over 250,002 pieces", "float32 training"):
            self.assertRegex(done.stdout, rf"{check}.* \| ok \|")


if __name__ == "__main__":
    absltest.main()
