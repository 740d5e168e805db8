import shutil

from absl.testing import absltest

from mlm.files import user_path
from mlm.workdir.directory import Workdir
from tests import buckets, toy_run

URL = "gs://bucket/runs/toy"


class BucketTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.files = self.enter_context(buckets.fake()) / "bucket/runs/toy"

    def test_a_run_begins_stops_and_resumes_there_and_ends_as_on_a_disk(self):
        with toy_run.signalled(15, during=10):
            self.assertEqual((stopped := toy_run.train(URL)).status, 143, stopped.err)
        (self.files / "checkpoints/10/commit_success.txt").unlink()  # As if that save had been cut short.
        self.assertEqual(Workdir(user_path(URL)).saved_steps(), [8])

        result = toy_run.train(URL, {"checkpoint.keep": 1, "checkpoint.keep_best": False, "log.profile": 1})
        self.assertEqual(result.status, 0, result.err)
        self.assertIn(f"Resuming {URL} after step 8", result.err)
        self.assertEqual({path.parts[-3] for path in self.files.glob("checkpoints/*/*/_METADATA")}, {"24"})
        self.assertLen(list(self.files.glob("tensorboard/*")), 2)
        self.assertNotEmpty(list(self.files.glob("profiles/**/*.xplane.pb")))
        losses = [
            [line["loss"] for line in toy_run.metrics(run)] for run in (self.files, toy_run.unbroken()[0])
        ]
        self.assertEqual(*losses)
        self.assertTrue(toy_run.weight_bytes(URL) == toy_run.weight_bytes(toy_run.unbroken()[0]))

    def test_a_run_copied_there_opens_at_any_checkpoint(self):
        shutil.copytree(local := toy_run.unbroken()[0], self.files)
        self.assertTrue(
            toy_run.weight_bytes(f"{URL}/checkpoints/8") == toy_run.weight_bytes(local / "checkpoints/8")
        )
        self.assertIn("finished its 24 steps already", toy_run.train(URL).err)

    def test_files_of_another_program_and_other_kinds_of_bucket_are_refused(self):
        self.files.mkdir(parents=True)
        (self.files / "config.json").write_text("theirs")
        self.assertIn("holds config.json but is no work directory", toy_run.train(URL).err)
        self.assertIn("only to a directory or a gs:// bucket", toy_run.train("hdfs://runs/toy").err)


if __name__ == "__main__":
    absltest.main()
