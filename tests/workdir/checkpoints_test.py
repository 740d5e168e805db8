import contextlib
import errno
import os
import resource
import shutil
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from mlm.errors import UserError
from mlm.workdir.checkpoints import Checkpoints, restore
from mlm.workdir.checksums import CHECKSUMS
from mlm.workdir.directory import Workdir
from tests import toy_run


@contextlib.contextmanager
def disk_full_at(step):
    """Fails the last act of that step's save, which happens in the background."""
    real = os.rename

    def rename(source, target, **options):
        if str(target).endswith(f"checkpoints/{step}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target, **options)

    with mock.patch.object(os, "rename", rename):
        yield


class KeepingTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.workdir = Workdir(Path(self.create_tempdir()))

    def save(self, losses, keep=1, keep_best=True):
        with Checkpoints(self.workdir.checkpoints, keep=keep, keep_best=keep_best) as checkpoints:
            for step, loss in losses.items():
                checkpoints.save(step, {"a.kernel": jnp.full(3, step)}, {"count": jnp.array(step)}, loss)
        return self.workdir.saved_steps()

    def read(self, step):
        return restore(self.workdir.checkpoints / str(step), "weights", {"a.kernel": jnp.full(3, 0)})

    def test_the_newest_and_the_best_survive_a_worsening_loss_and_a_restart(self):
        self.assertEqual(self.save({1: 3.0, 2: 2.0, 3: 4.0, 4: 5.0}), [2, 4])
        self.assertEqual(self.save({5: 6.0, 6: None}), [2, 6])
        np.testing.assert_array_equal(self.read(2)["a.kernel"], [2, 2, 2])
        self.assertEqual(self.save({10: 1.0}), [10])

    def test_the_best_can_be_given_up(self):
        self.assertEqual(self.save({1: 1.0, 2: 2.0, 3: 3.0}, keep=2, keep_best=False), [2, 3])

    def test_an_old_checkpoint_that_a_kill_left_half_deleted_is_cleared_away(self):
        self.save({1: 3.0, 2: 2.0, 3: 1.0}, keep=3)
        shutil.rmtree(self.workdir.checkpoints / "1" / "metrics")
        (self.workdir.checkpoints / "2" / "_CHECKPOINT_METADATA").unlink()
        self.assertEqual(self.save({4: 5.0}), [3, 4])

    def test_a_damaged_checkpoint_is_named_and_can_be_set_aside(self):
        self.save({1: 1.0, 2: 2.0})
        damaged = self.workdir.checkpoints / "2"
        for path in damaged.rglob("*"):
            if path.is_file():
                path.write_bytes(path.read_bytes()[:10])
        with self.assertRaisesRegex(UserError, f"the checkpoint {damaged} is damaged"):
            self.read(2)
        damaged.rename(damaged.with_name("2.damaged"))
        self.assertEqual(self.save({2: 2.0}), [1, 2])

    def test_a_damaged_older_checkpoint_does_not_stop_the_run(self):
        self.save({1: 2.0, 2: 1.0}, keep=2)
        for path in (self.workdir.checkpoints / "1").rglob("*"):
            if path.is_file():
                path.write_bytes(b"")
        self.assertEqual(self.save({3: 3.0}), [2, 3])

    def test_a_write_that_the_system_refuses_is_told_in_its_words(self):
        weights = {"a.kernel": jnp.asarray(np.random.default_rng(0).normal(size=4_000_000))}
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        self.addCleanup(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, limits[1]))
        with (
            self.assertRaisesRegex(UserError, f": {os.strerror(errno.EFBIG)}. Earlier checkpoints"),
            Checkpoints(self.workdir.checkpoints, keep=1, keep_best=False) as checkpoints,
        ):
            checkpoints.save(1, weights, {"count": jnp.array(1)})
        self.assertEmpty(self.workdir.saved_steps())


def zero_a_block(item):
    largest = max((path for path in item.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(largest.stat().st_size // 2)
        file.write(bytes(4096))


class DamageTest(absltest.TestCase):
    def test_a_reader_takes_the_checkpoint_before_unless_the_damaged_one_was_named(self):
        checkpoints = (workdir := toy_run.copy()) / "checkpoints"
        zero_a_block(checkpoints / "24" / "weights")
        with self.assertLogs("mlm", "WARNING") as logs:
            self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(checkpoints / "16"))
        self.assertRegex(logs.output[0], "24 is damaged .*fails its checksum.*using step 16")
        with self.assertRaisesRegex(UserError, "24 is damaged"):
            toy_run.weight_bytes(checkpoints / "24")
        for step in ("8", "16"):
            zero_a_block(checkpoints / step / "weights")
        with self.assertRaisesRegex(UserError, "no intact checkpoint"):
            toy_run.weight_bytes(workdir)

    def test_a_run_does_the_damaged_steps_again_and_deletes_nothing(self):
        checkpoints = (workdir := toy_run.copy()) / "checkpoints"
        zero_a_block(checkpoints / "24" / "weights")
        zero_a_block(checkpoints / "16" / "optimizer")
        self.assertIn("after step 8 of 24", toy_run.train(workdir).err)
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(toy_run.unbroken()[0]))
        self.assertLen(list(checkpoints.glob("*.damaged")), 2)

    def test_a_checkpoint_from_before_checksums_opens(self):
        ((workdir := toy_run.copy()) / "checkpoints" / "24" / CHECKSUMS).unlink()
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(toy_run.unbroken()[0]))


class FailureTest(absltest.TestCase):
    def test_a_failed_background_save_ends_the_run_and_harms_no_earlier_one(self):
        workdir = toy_run.copy(up_to=8)
        for failing, left in [(16, [8]), (24, [16])]:
            with self.subTest(failing), disk_full_at(failing):
                result = toy_run.train(workdir, {"checkpoint.keep": 1})
                self.assertEqual(result.status, 2)
                self.assertRegex(result.err, "error: cannot save a checkpoint .*No space left on device")
                self.assertEqual(toy_run.saved(workdir), left)
        self.assertEqual(toy_run.train(workdir).status, 0)
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(toy_run.unbroken()[0]))

    def test_a_disk_too_small_for_one_checkpoint_is_refused_before_training(self):
        with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=1_000_000)):
            result = toy_run.train(workdir := toy_run.scratch(), toy_run.TINY)
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, "error: a checkpoint takes .* has 1 MB free")
        self.assertFalse((workdir / "metrics.jsonl").exists())


if __name__ == "__main__":
    absltest.main()
