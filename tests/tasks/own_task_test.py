import functools
import json
import random
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest

import mlm
from examples.new_task import WORDS, Stars
from tests import toy_run

STARS = "examples.new_task:Stars"


class Faulty(Stars):
    def targets(self, example):
        return {"above": 1 / 0}


@functools.cache
def ratings():
    stars = random.Random(0).choices(range(1, 6), k=600)
    lines = [f"room {number} was {WORDS[each - 1]},{each}" for number, each in enumerate(stars)]
    (file := toy_run.scratch() / "stars.csv").write_text("\n".join(["text,label", *lines]))
    return file


def flags(changes=None):
    settings = {"objective": STARS, "data.train": ratings(), "model.layers": 1, "train.steps": 60}
    settings |= {"compute.precision": "float32", "checkpoint.every": 30} | (changes or {})
    return ["--config=classify:tiny", *(f"--config.{key}={value}" for key, value in settings.items())]


@functools.cache
def trained():
    result = toy_run.command(*flags(), f"--workdir={(workdir := toy_run.scratch())}")
    assert result.status == 0, result.err
    return workdir, result


class OwnTaskTest(absltest.TestCase):
    def test_it_learns_and_is_judged_by_its_own_metrics(self):
        workdir, result = trained()
        self.assertRegex(result.err, r"with held-out exact (1\.000|0\.9\d+), mean_error 0\.0")
        last = toy_run.metrics(workdir)[-1]
        self.assertEqual(last["valid_score"], last["valid_exact"])

    def test_eval_predict_and_an_export_need_trust_and_then_use_its_code(self):
        workdir, out = trained()[0], toy_run.scratch() / "hf"
        self.assertIn("--trust-code", toy_run.command("predict", f"--model={workdir}", "poor").err)
        mlm.load(workdir, trust_code=True).export(out)
        for model in (f"--model={workdir}", f"--model={out}"):
            self.assertEqual(toy_run.command("predict", model, "--trust-code", "room 3 was poor").out, "2\n")
            result = toy_run.command("eval", model, "--trust-code", f"--data={ratings()}", "--json")
            self.assertGreater(json.loads(result.out)["exact"], 0.95)
        with self.assertRaisesRegex(mlm.UserError, "ONNX graph cannot hold"):
            mlm.load(workdir, trust_code=True).export(toy_run.scratch() / "onnx", format="onnx")

    def test_it_resumes_with_the_same_bits(self):
        command = (*flags(), f"--workdir={(workdir := toy_run.scratch())}")
        with toy_run.signalled(signal.SIGTERM, during=7):
            self.assertNotEqual(toy_run.command(*command).status, 0)
        self.assertEqual(toy_run.command(*command).status, 0)
        ours, theirs = (mlm.load(each, trust_code=True).loaded for each in (workdir, trained()[0]))
        self.assertEqual(ours.fingerprint, theirs.fingerprint)

    def test_gradient_accumulation_changes_only_rounding(self):
        changes = {"train.micro_batch": 16, "train.steps": 1}
        toy_run.command(*flags(changes), f"--workdir={(workdir := toy_run.scratch())}")
        ours, theirs = (toy_run.metrics(each)[0] for each in (workdir, trained()[0]))
        for name in ("loss", "gradient_norm"):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5)

    def test_the_how_tos_task_learns_a_real_number_for_each_word_and_takes_long_texts(self):
        page = (Path(__file__).parents[2] / "docs/how-to/new_task.md").read_text()
        folder, draw, times = toy_run.scratch(), random.Random(0), {"up": 0.75, "down": 0.25}
        (folder / "word_times.py").write_text(re.findall(r"(?s)```python\n(.*?)```", page)[-1])
        texts = (draw.choices(list(times), k=draw.randint(8, 40)) for _ in range(300))
        records = ({"text": " ".join(words), "label": list(map(times.get, words))} for words in texts)
        (file := folder / "times.jsonl").write_text("\n".join(map(json.dumps, records)))
        changes = {"objective": "word_times:WordTimes", "data.train": file, "data.length": 32}
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            result = toy_run.command(*flags(changes), f"--workdir={folder / 'run'}")
            self.assertEqual(result.status, 0, result.err)
            (found,) = mlm.load(folder / "run", trust_code=True).predict(["up down down " * 100])
        np.testing.assert_allclose(found[:6], [0.75, 0.25, 0.25] * 2, atol=0.15)

    def test_it_can_be_planned(self):
        plan = json.loads(toy_run.command("plan", *flags(), "--device=h100", "--devices=2", "--json").out)
        self.assertEqual((plan["steps"], plan["batch"]), (60, 32))

    def test_a_fault_in_it_keeps_its_traceback(self):
        with self.assertRaises(ZeroDivisionError):
            toy_run.command("prepare", *flags({"objective": "tests.tasks.own_task_test:Faulty"}))

    def test_it_has_no_demonstration(self):
        result = toy_run.command("prepare", "--config=classify", f"--config.objective={STARS}")
        self.assertIn("needs examples", result.err)


if __name__ == "__main__":
    absltest.main()
