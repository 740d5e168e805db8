"""Two real processes, against the toy run on one."""

import functools
import json
import shutil

import numpy as np
import pytest
from absl.testing import absltest

import mlm
from tests import toy_run, two_hosts

pytestmark = pytest.mark.slow

# Notes the rows that a host makes and where it listens. Host 1 sends itself a signal during a step.
OBSERVED = """
import atexit, json, os, psutil
from pathlib import Path
from mlm.pipeline.batches import TrainingBatches
from mlm.training.step import Step
from mlm.workdir.checkpoints import Checkpoints

seen = {{"rows": {{}}, "addresses": []}}
atexit.register(lambda: Path({notes!r}, str(INDEX)).write_text(json.dumps(seen)))
indices, update, save = TrainingBatches.indices, Step.__call__, Checkpoints.save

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

TrainingBatches.indices, Step.__call__ = noted, signalled
Checkpoints.save = lambda self, *arguments: (save(self, *arguments), self.wait())
"""

# Carries out several command lines in turn, each host its own, and prints how each ended.
IN_TURN = """
import json, sys
from tests import toy_run
{before}
print(json.dumps([toy_run.command(*lines[INDEX], *FLAGS) for lines in json.loads(sys.argv[1])]))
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


def in_turn(*pairs, before=""):
    results = two_hosts.run(IN_TURN.format(before=before), json.dumps(pairs))
    assert [result.status for result in results] == [0, 0], results
    by_host = [[toy_run.Result(*each) for each in json.loads(result.out)] for result in results]
    return list(zip(*by_host, strict=True))


class Case(absltest.TestCase):
    def assert_like(self, workdir, other, steps, names=("loss", "gradient_norm", "valid_loss")):
        ours, theirs = toy_run.metrics(workdir), toy_run.metrics(other)
        self.assertEqual(ours[-1]["step"], steps)
        for line, expected in zip(ours, theirs[: len(ours)], strict=True):
            self.assertEqual(line["step"], expected["step"])
            for name in expected.keys() & names:
                self.assertAlmostEqual(line[name], expected[name], delta=1e-4 * abs(expected[name]), msg=name)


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
        elsewhere = shutil.copytree(stopped()[0], toy_run.scratch() / "elsewhere")
        ours, theirs = (
            mlm.load(w / "checkpoints" / "8").snapshot.weights for w in (elsewhere, toy_run.unbroken()[0])
        )
        for name, array in theirs.items():
            np.testing.assert_allclose(ours[name], array, atol=1e-4, err_msg=name)
        for result in two_hosts.command(*toy_run.flags(), f"--workdir={elsewhere}"):
            self.assertEqual(result.status, 0, result.err)
        self.assert_like(elsewhere, toy_run.unbroken()[0], steps=24)


class KilledTest(Case):
    def test_the_survivor_ends_with_an_error_and_one_process_finishes_the_run(self):
        workdir, (survivor, killed), _ = interrupted(9, 13, {"hosts.timeout": 60})
        self.assertEqual((survivor.status, killed.status), (2, -9), survivor.err)
        self.assertRegex(survivor.err, "error: host 0 has lost its connection to another host")
        self.assertNotIn("Traceback", survivor.err)
        self.assertIn("after step 8 of 24", toy_run.train(workdir).err)
        self.assert_like(workdir, toy_run.unbroken()[0], steps=24)


class TogetherTest(Case):
    def test_a_batch_that_does_not_divide_and_hosts_that_differ_are_refused_on_both(self):
        def line(changes=None, workdir=toy_run.scratch() / "run"):  # noqa: B008
            return [*toy_run.flags(changes), f"--workdir={workdir}"]

        cases = {
            "train.batch=15 does not divide among 2 devices; use 14 or 16": [line({"train.batch": 15})] * 2,
            "seed is 0 on host 0 and 1 on host 1": [line(), line({"seed": 1})],
            r"data.valid is \w+ on host 0": [line(), line({"data.valid": toy_run.texts()[0]})],
            "host 1 does not see the work directory": [line(), line(workdir=toy_run.copy())],
            "the newest checkpoint is 8 on host 0 and none on host 1": [line(workdir=toy_run.copy(8))] * 2,
        }
        stale = "import mlm.workdir.directory as d\nif INDEX: d.Workdir.saved_steps = lambda _: []"
        for message, results in zip(cases, in_turn(*cases.values(), before=stale), strict=True):
            for result in results:
                self.assertEqual(result.status, 2, message)
                self.assertRegex(result.err, f"error: .*{message}")

    def test_hosts_whose_clocks_disagree_count_and_save_the_same_steps(self):
        fast = """
import time, types
from mlm.training import budget, loop
budget.time = loop.time = types.SimpleNamespace(monotonic=lambda: next(ticks) * (100 if INDEX else 1))
ticks = iter(range(10**9))
"""
        changes = {"train.steps": None, "train.minutes": 0.5, "checkpoint.minutes": 1, "checkpoint.keep": 99}
        line = [
            *toy_run.flags(changes | {"checkpoint.every": 99}),
            f"--workdir={(workdir := toy_run.scratch())}",
        ]
        (results,) = in_turn([line, line], before=fast)
        self.assertEqual([result.status for result in results], [0, 0], results)
        steps = json.loads((workdir / "run.json").read_text())["steps"]
        self.assertBetween(steps, 15, 30)  # By the clock of host 0, on which a step takes a second.
        # Host 1 is late at every step, and is heard a step after.
        self.assertEqual(toy_run.saved(workdir), sorted({*range(2, steps, 2), steps}))

    def test_fine_tuning_gives_the_figures_of_one_process(self):
        flags = ["--config=classify", f"--config.init={toy_run.unbroken()[0]}", "--config.train.steps=6"]
        flags += [
            "--config.compute.precision=float32",
            "--config.data.length=16",
            "--config.checkpoint.every=3",
        ]
        one, two = toy_run.scratch(), toy_run.scratch()
        for result in [
            toy_run.command(*flags, f"--workdir={one}"),
            *two_hosts.command(*flags, f"--workdir={two}"),
        ]:
            self.assertEqual(result.status, 0, result.err)
        self.assert_like(two, one, steps=6, names=("loss", "valid_loss", "valid_accuracy"))


if __name__ == "__main__":
    absltest.main()
