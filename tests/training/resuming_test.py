import json
import shutil
import signal
import threading
import time
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.config import resolve
from mlm.objectives import packed_text
from mlm.objectives.text_data import Texts
from mlm.training.experiment import Experiment
from mlm.training.resuming import differences
from mlm.workdir.checkpoints import restore
from mlm.workdir.directory import Workdir
from tests import toy_run
from tests.marks import slow

# Orbax renames a checkpoint's directory once all of it is written.
WHILE_SAVING_STEP_16 = """
import signal, sys

def intervene(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoints/16"):
        {}

sys.addaudithook(intervene)
"""


def curve(workdir):
    names = ("step", "loss", "accuracy", "gradient_norm", "learning_rate")
    return [[line[name] for name in names] for line in toy_run.metrics(workdir)]


def optimizer_bytes(workdir):
    like = Experiment.of(toy_run.config()).step().abstract_state.optimizer
    state = restore(workdir / "checkpoints" / str(toy_run.STEPS), "optimizer", like)
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


class InterruptionTest(absltest.TestCase):
    def assert_as_if_unbroken(self, workdir):
        unbroken, _ = toy_run.unbroken()
        self.assertEqual(curve(workdir), curve(unbroken))
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(unbroken))
        self.assertTrue(optimizer_bytes(workdir) == optimizer_bytes(unbroken))

    def start(self, workdir, **options):
        toy_run.unbroken()  # Fills the compilation cache.
        run = self.enter_context(toy_run.process(*toy_run.flags(), f"--workdir={workdir}", **options))
        self.addCleanup(run.kill)
        return run

    @slow
    def test_killed_at_any_moment_and_then_during_a_save_it_ends_as_an_unbroken_run(self):
        workdir = toy_run.scratch()
        # However late the kill comes, the run is not over.
        run = self.start(workdir, before=WHILE_SAVING_STEP_16.format("signal.pause()"))
        while not toy_run.saved(workdir) and run.poll() is None:
            time.sleep(0.002)
        run.kill()
        self.assertEqual(run.wait(), -signal.SIGKILL)

        run = self.start(workdir, before=WHILE_SAVING_STEP_16.format("signal.raise_signal(signal.SIGKILL)"))
        self.assertIn("after step 8 of 24", run.communicate()[1])
        self.assertEqual(run.returncode, -signal.SIGKILL)
        self.assertEqual(toy_run.saved(workdir), [8])
        self.assertNotEmpty(list(workdir.glob("checkpoints/16?*")))

        result = toy_run.train(workdir)
        self.assertEqual(result.status, 0, result.err)
        self.assertEqual(sorted(path.name for path in workdir.glob("checkpoints/*")), ["16", "24"])
        self.assert_as_if_unbroken(workdir)

    def test_signals_save_the_step_in_hand_even_in_the_second_epoch(self):
        workdir, handlers = toy_run.scratch(), [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
        self.assertLess(Experiment.of(toy_run.config()).data.batches.rows_per_epoch, 18 * 16)
        for number, step, status in [(signal.SIGINT, 3, 130), (signal.SIGTERM, 19, 143)]:
            with toy_run.signalled(number, during=step):
                result = toy_run.train(workdir)
            self.assertEqual(result.status, status)
            self.assertIn(f"Saved step {step} of 24; the same command resumes.", result.err)
            self.assertEqual(toy_run.saved(workdir)[-1], step)
            self.assertEqual([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)], handlers)

        # A signal that comes with the last step leaves nothing undone.
        with toy_run.signalled(signal.SIGTERM, during=toy_run.STEPS):
            result = toy_run.train(workdir)
        self.assertEqual(result.status, 0)
        self.assertNotIn("Stopping", result.err)
        self.assertIn("valid_loss", toy_run.metrics(workdir)[-1])
        self.assert_as_if_unbroken(workdir)

    def test_a_run_that_ends_in_an_error_leaves_no_prefetch_thread(self):
        def fail(step, update, state):
            raise ZeroDivisionError

        before = set(threading.enumerate())
        # The traceback is kept, as a notebook keeps it, and with it every frame's locals.
        with toy_run.on_each_step(fail):
            try:
                toy_run.train(toy_run.scratch())
            except ZeroDivisionError as error:
                kept = error
        prefetchers = [t for t in set(threading.enumerate()) - before if t.name.startswith("grain")]
        for thread in prefetchers:
            thread.join(timeout=10)
        self.assertEmpty([thread for thread in prefetchers if thread.is_alive()])
        self.assertIsNotNone(kept.__traceback__)

    def test_a_moved_run_resumes_on_moved_text_and_drops_the_lines_after_its_checkpoint(self):
        workdir = toy_run.copy(up_to=16)
        with (workdir / "metrics.jsonl").open("a") as file:
            file.write('{"step": 25, "lo')
        moved = shutil.copy(toy_run.texts()[0], toy_run.scratch() / "renamed.txt")
        result = toy_run.train(workdir, {"data.train": moved, "checkpoint.keep": 1})
        self.assertIn("after step 16 of 24", result.err)
        self.assert_as_if_unbroken(workdir)

    def test_a_finished_run_is_left_as_it_is(self):
        workdir = toy_run.copy()
        result = toy_run.train(workdir)
        self.assertEqual(result.status, 0)
        self.assertIn("finished its 24 steps already", result.err)
        self.assertEqual(toy_run.metrics(workdir), toy_run.metrics(toy_run.unbroken()[0]))


class ChangeTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"masking.rate": 0.3}, "masking.rate was 0.15 and is now 0.3"),
        ({"model.layers": 3}, "model.layers was 1 and is now 3"),
        ({"train.steps": None, "train.epochs": 2}, "train.steps was 24 and is now unset"),
        ({"data.valid": None}, "the text of data.valid"),
    )
    def test_a_changed_setting_is_named_and_nothing_is_touched(self, changes, named):
        workdir = toy_run.copy(up_to=16)
        before = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
        result = toy_run.train(workdir, changes)
        self.assertEqual(result.status, 2)
        self.assertIn(named, result.err)
        self.assertTrue({path: path.read_bytes() for path in before} == before)

    def test_changed_text_is_named(self):
        edited = toy_run.scratch() / "train.txt"
        edited.write_text(toy_run.texts()[0].read_text().replace("cat", "cow", 1))
        result = toy_run.train(toy_run.copy(up_to=16), {"data.train": edited})
        self.assertEqual(result.status, 2)
        self.assertIn("the text of data.train is not what it was", result.err)

    def test_settings_that_leave_the_updates_alone_may_change(self):
        free = {"log.every": 5, "checkpoint.every": 3, "train.micro_batch": 4, "compute.attention": "plain"}
        config = resolve(toy_run.config(free))
        self.assertEmpty(differences(Workdir(toy_run.unbroken()[0]).record(), config, Texts.of(config)))

    def test_a_teacher_may_be_pinned_since_its_weights_are_compared(self):
        config, record = resolve(toy_run.config()), Workdir(toy_run.unbroken()[0]).record()
        record.config["teacher"] = "owner/model"
        for teacher, count in {"owner/model@abc": 0, "owner/other": 1}.items():
            config.teacher = teacher
            self.assertLen(differences(record, config, Texts.of(config)), count)

    def test_a_setting_that_an_older_release_lacked_counts_as_its_default(self):
        workdir = toy_run.copy()
        recorded = json.loads((workdir / "config.json").read_text())
        del recorded["masking"]["unit"]
        (workdir / "config.json").write_text(json.dumps(recorded))
        self.assertEqual(toy_run.train(workdir).status, 0)

    def test_a_run_of_the_first_format_goes_on_in_its_own_order(self):
        with toy_run.signalled(signal.SIGINT, during=3):
            toy_run.train(workdir := toy_run.scratch(), {"data.version": 1})
        config, record = (json.loads((workdir / name).read_text()) for name in ("config.json", "run.json"))
        del config["data"]["version"], record["init"], record["uses_best"], record["caveat"]
        (workdir / "config.json").write_text(json.dumps(config))
        (workdir / "run.json").write_text(json.dumps(record | {"format_version": 1}))
        with mock.patch.object(packed_text, "TrainingBatches", wraps=packed_text.TrainingBatches) as batches:
            self.assertIn("after step 3 of 24", toy_run.train(workdir).err)
        self.assertEqual({call.args[-1] for call in batches.call_args_list}, {1})

    def test_a_run_from_before_its_recipe_had_an_informed_start_goes_on_without(self):
        changes = {"model.learned_positions": True, "model.relative_positions": "none"}
        with toy_run.signalled(signal.SIGINT, during=3):
            toy_run.train(workdir := toy_run.scratch(), changes | {"start.random": True})
        self.assertRegex(toy_run.train(workdir, changes).err, "error: .*start.* was")
        config = json.loads((workdir / "config.json").read_text())
        del config["start"]["random"]
        (workdir / "config.json").write_text(json.dumps(config))
        self.assertIn("after step 3 of 24", toy_run.train(workdir, changes).err)
        self.assertIn("has finished", toy_run.train(workdir, changes | {"start.random": True}).err)

    def test_a_run_of_mlm_fast_from_before_it_had_duplicates_and_sentences_goes_on_without(self):
        fast, workdir = mlm.load_config("mlm_fast"), toy_run.copy(up_to=16)
        changes = {key: fast[key] for key in ("loss.duplicates", "data.sentences", "masking.final_rate")}
        self.assertRegex(toy_run.train(workdir, changes).err, "error: .*data.sentences was")
        config = json.loads((workdir / "config.json").read_text())
        del config["loss"]["duplicates"], config["data"]["sentences"]
        (workdir / "config.json").write_text(json.dumps(config))
        self.assertRegex(toy_run.train(workdir, changes).err, "error: .*data.sentences was")
        (workdir / "config.json").write_text(json.dumps(config | {"name": "mlm_fast"}))
        other = toy_run.train(workdir, changes | {"masking.final_rate": 0.1})
        self.assertRegex(other.err, "error: .*masking.final_rate was")
        self.assertIn("keeps loss.duplicates=0.0, data.sentences=0.0", toy_run.train(workdir, changes).err)
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(toy_run.unbroken()[0]))

    def test_a_run_that_saved_nothing_gives_way_to_other_settings(self):
        workdir = toy_run.copy(up_to=0)
        self.assertEqual(toy_run.train(workdir, {"train.steps": 2}).status, 0)
        self.assertEqual([line["step"] for line in toy_run.metrics(workdir)], [1, 2])
        self.assertLen(list(workdir.glob("tensorboard/*")), 1)


class InitTest(absltest.TestCase):
    def test_a_rerun_needs_the_same_weights_and_ends_as_an_unbroken_run(self):
        changes = {"init": (init := toy_run.copy()), "train.steps": 3}
        with toy_run.signalled(signal.SIGINT, during=1):
            toy_run.train(workdir := toy_run.scratch(), changes)
        other = toy_run.train(workdir, changes | {"init": toy_run.copy(up_to=8)})
        self.assertRegex(other.err, "error: .*init was")
        toy_run.train(unbroken := toy_run.scratch(), changes)
        self.assertEqual(toy_run.train(workdir, changes | {"init": init / "checkpoints" / "24"}).status, 0)
        self.assertTrue(toy_run.weight_bytes(workdir) == toy_run.weight_bytes(unbroken))
        shutil.rmtree(init / "checkpoints" / "24")
        self.assertRegex(
            toy_run.train(workdir, changes).err, "error: .*weights of init are not what they were"
        )

    def test_going_on_replays_no_batch(self):
        inits = ("", toy_run.unbroken()[0], toy_run.unbroken()[0] / "checkpoints" / "16")
        orders = [Experiment.of(toy_run.config({"init": init})).data.batches for init in inits]
        self.assertLen({tuple(order.indices(step)[0]) for order in orders for step in range(30)}, 90)


if __name__ == "__main__":
    absltest.main()
