import json
import shutil

from absl.testing import absltest

import mlm
from mlm.analysis.runs import Run, find_runs
from tests import toy_run


def with_lines(lines):
    workdir, cut_short = toy_run.copy(up_to=0), '{"step": 9, "lo'
    (workdir / "metrics.jsonl").write_text("\n".join([*map(json.dumps, lines), cut_short]))
    return Run(workdir)


class RunsTest(absltest.TestCase):
    def test_totals_add_up_each_lines_speed_and_time(self):
        run = with_lines(
            [
                {"step": 0, "valid_loss": 3.0},
                {"step": 2, "tokens_per_s": 10, "flops_per_s": 1_000, "seconds": 30},
                {"step": 4, "tokens_per_s": 5, "flops_per_s": 500, "seconds": 90, "loss": "damaged"},
            ]
        )
        totals = [[line[name] for name in ("step", "tokens", "flops", "minutes")] for line in run.lines]
        self.assertEqual(totals, [[0, 0, 0, 0], [2, 300, 30_000, 0.5], [4, 750, 75_000, 2]])
        self.assertEmpty(run.values("loss"))

    def test_a_real_run_counts_its_tokens_without_padding(self):
        self.assertBetween(
            Run(toy_run.unbroken()[0]).latest("tokens") / (toy_run.STEPS * 16 * 16), 0.8, 0.999
        )

    def test_runs_are_found_in_folders_and_named_by_what_differs(self):
        folder, original = toy_run.scratch(), toy_run.copy(up_to=0)
        for name in ("sweep/fast/seed-0", "sweep/fast/seed-1", "sweep/faster/seed-0"):
            shutil.copytree(original, folder / name)
        runs = find_runs([folder, folder / "sweep/fast/seed-0"])
        self.assertEqual([run.name for run in runs], ["fast/seed-0", "fast/seed-1", "faster/seed-0"])
        self.assertEqual([run.group for run in runs], ["fast", "fast", "faster"])
        self.assertEqual([run.name for run in find_runs([original])], ["run"])
        with self.assertRaisesRegex(mlm.UserError, "no work directory"):
            find_runs([toy_run.scratch()])


if __name__ == "__main__":
    absltest.main()
