import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.workdir.directory import FORMAT_VERSION, Workdir
from tests import toy_run


class WorkdirTest(parameterized.TestCase):
    def assert_refused(self, result, pattern):
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, f"error: .*{pattern}")

    def test_it_holds_the_promised_files_and_its_format(self):
        workdir, _ = toy_run.unbroken()
        promised = ["config.json", "run.json", "metrics.jsonl", "checkpoints", "tokenizer", "tensorboard"]
        self.assertContainsSubset(promised, [path.name for path in workdir.iterdir()])
        self.assertEqual(json.loads((workdir / "run.json").read_text())["format_version"], FORMAT_VERSION)
        self.assertEqual(json.loads((workdir / "config.json").read_text())["model"]["width"], 32)

    def test_a_moved_one_opens_without_the_cache(self):
        moved = toy_run.copy().rename(toy_run.scratch() / "mes modèles [1]")
        expected = toy_run.weight_bytes(toy_run.unbroken()[0])
        with mock.patch.dict(os.environ, MLM_CACHE=str(toy_run.scratch())):
            self.assertTrue(toy_run.weight_bytes(moved) == expected)

    def test_a_newer_format_is_refused_for_reading_and_for_training(self):
        record = (workdir := toy_run.copy()) / "run.json"
        record.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
        self.assert_refused(toy_run.train(workdir), "upgrade mlm")
        self.assert_refused(toy_run.command("fill", f"--model={workdir}", "[MASK]"), "upgrade mlm")

    @parameterized.product(
        name=["run.json", "config.json"], content=["", "[]", "{}", '{"format_version": 1}']
    )
    def test_a_damaged_file_is_named(self, name, content):
        ((workdir := toy_run.copy()) / name).write_text(content)
        self.assert_refused(toy_run.train(workdir), name)
        self.assert_refused(toy_run.command("fill", f"--model={workdir}", "[MASK]"), name)

    def test_two_runs_cannot_share_one_but_a_reader_may_look_in(self):
        workdir = toy_run.copy()
        with Workdir(workdir).locked():
            self.assert_refused(toy_run.train(workdir), "another run is using")
            self.assertEqual(mlm.load(workdir).metrics["step"], toy_run.STEPS)
        self.assertEqual(toy_run.train(workdir).status, 0)

    def test_files_of_another_program_are_not_overwritten(self):
        (theirs := toy_run.scratch() / "config.json").write_text("theirs")
        for _ in range(2):
            self.assert_refused(toy_run.train(theirs.parent), "holds config.json but is no work directory")
        self.assert_refused(toy_run.train(theirs), "cannot write")
        self.assertEqual(theirs.read_text(), "theirs")

    def test_checkpoints_without_their_record_are_not_overwritten(self):
        ((workdir := toy_run.copy()) / "run.json").unlink()
        self.assert_refused(toy_run.train(workdir), "choose another --workdir")
        self.assertEqual(toy_run.saved(workdir), [8, 16, 24])

    def test_a_start_that_the_disk_cut_short_can_be_made_again(self):
        workdir, real = toy_run.scratch(), Path.write_text

        def write_text(path, *arguments, **options):
            if "run.json" in path.name:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(path, *arguments, **options)

        with mock.patch.object(Path, "write_text", write_text):
            self.assert_refused(toy_run.train(workdir), "run.json: No space left on device")
        self.assertEqual(toy_run.train(workdir, {"train.steps": 1}).status, 0)

    def test_a_missing_checkpoint_or_tokenizer_is_named(self):
        workdir = toy_run.copy(up_to=8)
        with self.assertRaisesRegex(mlm.UserError, r"the saved steps are \[8\]"):
            mlm.load(workdir / "checkpoints" / "16")
        shutil.rmtree(workdir / "tokenizer")
        self.assert_refused(toy_run.train(workdir), "tokenizer")
        with self.assertRaisesRegex(mlm.UserError, "no checkpoint yet"):
            mlm.load(toy_run.copy(up_to=0))


if __name__ == "__main__":
    absltest.main()
