"""Two real processes, against the toy run on one."""

import functools
import json
import shutil

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from tests import toy_run, two_hosts
from tests.marks import slow

# Notes the rows that a host makes and where it listens. Host 1 sends itself a signal during a step.
OBSERVED = """
import atexit, json, os, psutil
from pathlib import Path
from mlm.pipeline.batches import TrainingBatches
from mlm.training.step import TrainStep
from mlm.workdir.checkpoints import Checkpoints

seen = {{"rows": {{}}, "addresses": []}}
atexit.register(lambda: Path({notes!r}, str(INDEX)).write_text(json.dumps(seen)))
indices, update, save = TrainingBatches.indices, TrainStep.__call__, Checkpoints.save

def noted(self, step, *places):
    found = indices(self, step, *places)
    seen["rows"][step] = found[0].tolist()
    return found

def signalled(self, state, rows, step, *rest):
    if step + 1 == {during}:
        seen["addresses"] = [each.laddr.ip for each in psutil.Process().net_connections()]
        if INDEX == 1:
            os.kill(os.getpid(), {signal})
    return update(self, state, rows, step, *rest)

TrainingBatches.indices, TrainStep.__call__ = noted, signalled
Checkpoints.save = lambda self, *arguments: (save(self, *arguments), self.wait())
"""

# Carries out several command lines in turn, which saves starting anew, and prints how each ended.
IN_TURN = """
import contextlib, itertools, json, sys, types
from unittest import mock
from tests import toy_run

clock = types.SimpleNamespace(monotonic=itertools.count(step=100 if INDEX else 1).__next__)
PATCHES = {
    "clocks": {"mlm.training.budget.time": clock, "mlm.training.loop.time": clock},
    "stale": {"mlm.workdir.directory.Workdir.saved_steps": lambda _: []} if INDEX else {},
}
results = {}
for name, lines in json.loads(sys.argv[1]).items():
    with contextlib.ExitStack() as patches:
        for target, stand_in in PATCHES.get(name, {}).items():
            patches.enter_context(mock.patch(target, stand_in))
        results[name] = toy_run.command(*lines[INDEX], *FLAGS)
print(json.dumps(results))
"""


def interrupted(signal, during, changes=None, **options):
    workdir, notes = toy_run.scratch() / "run", toy_run.scratch()
    before = OBSERVED.format(notes=str(notes), signal=signal, during=during)
    results = two_hosts.command(*toy_run.flags(changes), f"--workdir={workdir}", before=before, **options)
    return workdir, results, [json.loads(path.read_text()) for path in sorted(notes.iterdir())]


@functools.cache
def stopped():
    """Eight devices on two hosts, with the state sharded over all, and SIGTERM for one host in step 11."""
    return interrupted(15, 11, {"mesh.shards": 8}, devices=4)


def fine_tuning(workdir):
    settings = ["train.steps=4", "checkpoint.every=4", "compute.precision=float32", "data.length=16"]
    settings.append(f"init={toy_run.unbroken()[0]}")
    return ["--config=classify", *(f"--config.{setting}" for setting in settings), f"--workdir={workdir}"]


@functools.cache
def together():
    """A directory with a run for each case, and each case's results on two hosts of one device each."""
    runs = toy_run.scratch()
    shutil.copytree(stopped()[0], runs / "copied")
    shutil.copytree(toy_run.copy(up_to=8), runs / "stale")

    def line(name, changes=None):
        return [*toy_run.flags(changes), f"--workdir={runs / name}"]

    by_the_clock = {"train.steps": None, "train.minutes": 0.2, "checkpoint.minutes": 1, "checkpoint.keep": 9}
    cases = {
        "batch": [line("refused", {"train.batch": 15})] * 2,
        "seed": [line("refused"), line("refused", {"seed": 1})],
        "text": [line("refused"), line("refused", {"data.valid": toy_run.texts()[0]})],
        "apart": [line("refused"), line("stale")],
        "stale": [line("stale")] * 2,
        "copied": [line("copied")] * 2,
        "clocks": [line("clocks", by_the_clock | {"checkpoint.every": 99})] * 2,
        "tuned": [fine_tuning(runs / "tuned")] * 2,
    }
    hosts = two_hosts.run(IN_TURN, json.dumps(cases))
    assert [host.status for host in hosts] == [0, 0], hosts
    return runs, {name: [toy_run.Result(*json.loads(host.out)[name]) for host in hosts] for name in cases}


class Case(parameterized.TestCase):
    def finished(self, case):
        runs, results = together()
        self.assertEqual([result.status for result in results[case]], [0, 0], results[case])
        return runs / case

    def assert_like(self, workdir, other, steps, names=("loss", "gradient_norm", "valid_loss")):
        ours, theirs = toy_run.metrics(workdir), toy_run.metrics(other)
        self.assertEqual(ours[-1]["step"], steps)
        for line, expected in zip(ours, theirs[: len(ours)], strict=True):
            self.assertEqual(line["step"], expected["step"])
            for name in expected.keys() & names:
                self.assertAlmostEqual(line[name], expected[name], delta=1e-4 * abs(expected[name]), msg=name)


@slow
class StoppedTest(Case):
    def test_a_signal_for_one_host_makes_both_save_the_same_step(self):
        workdir, results, _ = stopped()
        for result in results:
            self.assertEqual(result.status, 143, result.err)
            self.assertEndsWith(result.err, "Saved step 12 of 24; the same command resumes.\n")
        self.assertEqual(toy_run.saved(workdir), [8, 12])

    def test_the_losses_and_the_counts_are_those_of_one_process(self):
        self.assert_like(stopped()[0], toy_run.unbroken()[0], steps=12)
        for ours, theirs in zip(*map(toy_run.metrics, [stopped()[0], toy_run.unbroken()[0]]), strict=False):
            flops_per_token = [line["flops_per_s"] / line["tokens_per_s"] for line in (ours, theirs)]
            self.assertAlmostEqual(flops_per_token[0] / flops_per_token[1], 1)

    def test_the_hosts_hold_disjoint_halves_of_each_batch(self):
        first, second = (seen["rows"] for seen in stopped()[2])
        drawn = [row for step in map(str, range(12)) for half in (first, second) for row in half[step]]
        self.assertLen(set(drawn), 12 * 16)
        self.assertLen(drawn, 12 * 16)

    def test_one_host_logs_and_all_stay_on_loopback_and_off_standard_output(self):
        workdir, (first, second), seen = stopped()
        self.assertIn("Step 8: held-out loss", first.err)
        self.assertNotRegex(second.err, "held-out|Training|warning")
        self.assertEqual(first.out + second.out, "")
        self.assertLen(list(workdir.glob("tensorboard/*")), 1)
        addresses = {address.removeprefix("::ffff:") for host in seen for address in host["addresses"]}
        self.assertEqual(addresses, {"127.0.0.1"})

    def test_a_copy_opens_on_one_device_and_finishes_on_two(self):
        self.assert_like(copied := self.finished("copied"), unbroken := toy_run.unbroken()[0], steps=24)
        elsewhere = shutil.copytree(stopped()[0], toy_run.scratch() / "elsewhere")
        for run, step in [(elsewhere, "8"), (copied, "24")]:
            ours, theirs = (mlm.load(each / "checkpoints" / step).loaded.weights for each in (run, unbroken))
            for name, array in theirs.items():
                np.testing.assert_allclose(ours[name], array, atol=1e-4, err_msg=name)


@slow
class KilledTest(Case):
    def test_the_survivor_ends_with_an_error_and_one_process_finishes_the_run(self):
        workdir, (survivor, killed), _ = interrupted(9, 13, {"hosts.timeout": 60})
        self.assertEqual((survivor.status, killed.status), (2, -9), survivor.err)
        self.assertRegex(survivor.err, "error: host 0 has lost its connection to another host")
        self.assertNotIn("Traceback", survivor.err)
        self.assertIn("after step 8 of 24", toy_run.train(workdir).err)
        self.assert_like(workdir, toy_run.unbroken()[0], steps=24)


@slow
class TogetherTest(Case):
    @parameterized.parameters(
        ("batch", "train.batch=15 does not divide among 2 devices; use 14 or 16"),
        ("seed", "seed is 0 on host 0 and 1 on host 1"),
        ("text", r"data.valid is \w+ on host 0"),
        ("apart", "host 1 does not see the work directory"),
        ("stale", "the newest checkpoint is 8 on host 0 and none on host 1"),
    )
    def test_a_batch_that_does_not_divide_and_hosts_that_differ_are_refused_on_both(self, case, message):
        runs, results = together()
        for result in results[case]:
            self.assertEqual(result.status, 2)
            self.assertRegex(result.err, f"error: .*{message}")
        self.assertFalse((runs / "refused").exists())

    def test_hosts_whose_clocks_disagree_count_and_save_the_same_steps(self):
        workdir = self.finished("clocks")
        steps = json.loads((workdir / "run.json").read_text())["steps"]
        self.assertBetween(steps, 3, 12)  # Twelve seconds on the clock of host 0, where a step takes one.
        # Host 1 is late at every step, and is heard a step after.
        self.assertEqual(toy_run.saved(workdir), sorted({*range(2, steps, 2), steps}))

    def test_fine_tuning_gives_the_figures_of_one_process(self):
        self.assertEqual(toy_run.command(*fine_tuning(one := toy_run.scratch())).status, 0)
        self.assert_like(self.finished("tuned"), one, steps=4, names=("loss", "valid_loss", "valid_accuracy"))


if __name__ == "__main__":
    absltest.main()
