import contextlib
import functools
import json
import shutil
import sys
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from tests import toy_run

CODE = "their_block:Theirs"
SOURCE = """from flax import nnx

class Theirs(nnx.Module):
    def __init__(self, factory, index):
        self.norm = factory.norm(factory.architecture.width)

    def __call__(self, x, context):
        return x + self.norm(context.shifted(x, 1))
"""
BRIEF = {"train.steps": 1, "model.layers": 1, "model.width": 16, "optimizer.kind": "adamw"}
REFUSAL = f"needs the code '{CODE}'.*--trust-code"


@contextlib.contextmanager
def beside_the_code():
    """As a new process would start in the folder that holds it."""
    with contextlib.chdir(folder()), mock.patch.object(sys, "path", list(sys.path)):
        sys.modules.pop("their_block", None)
        yield


@functools.cache
def folder():
    ((directory := toy_run.scratch()) / "their_block.py").write_text(SOURCE)
    return directory


@functools.cache
def trained():
    with beside_the_code():
        model = mlm.train(toy_run.config(BRIEF | {"model.block": CODE, "trust_code": True}), folder() / "run")
    assert model.architecture.block == CODE
    return folder() / "run"


def edited(workdir, change):
    copy = shutil.copytree(workdir, toy_run.scratch() / "run")
    change(record := json.loads((copy / "run.json").read_text()))
    (copy / "run.json").write_text(json.dumps(record))
    return copy


class TrustTest(parameterized.TestCase):
    def setUp(self):
        self.run_ = trained()
        self.enter_context(beside_the_code())

    def assert_refused(self, *arguments):
        result = toy_run.command(*arguments)
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, REFUSAL)
        self.assertNotIn("their_block", sys.modules)

    @parameterized.parameters(
        "fill --model=RUN [MASK]",
        "fill --model=RUN/checkpoints/1 -- --trust-code",
        "export --model=RUN --out=out",
        "search --model=RUN --data=TEXT cat",
        "plan --config=mlm_base --config.init=RUN",
        "train --config=mlm_base --config.init=RUN --config.data.train=TEXT",
        "train --config=distilbert --config.teacher=RUN --config.data.train=TEXT",
        "train --config=classify --config.init=RUN --config.model.block=mlm.models.encoder:Block",
    )
    def test_nothing_is_imported_without_trust_whatever_the_stored_config_says(self, line):
        line = line.replace("RUN", str(self.run_)).replace("TEXT", str(toy_run.texts()[0]))
        self.assert_refused(*line.split())

    @parameterized.parameters("load", "TextTower")
    def test_python_is_refused_too_and_trust_lasts_for_one_call(self, name):
        with self.assertRaisesRegex(mlm.UserError, REFUSAL):
            getattr(mlm, name)(self.run_)
        self.assertNotIn("their_block", sys.modules)
        getattr(mlm, name)(self.run_, trust_code=True)
        with self.assertRaisesRegex(mlm.UserError, REFUSAL):
            getattr(mlm, name)(self.run_)

    @parameterized.parameters([[]], [["--trust-code"]])
    def test_a_report_needs_no_trust_and_never_imports_the_code(self, flags):
        result = toy_run.command("report", self.run_, *flags)
        self.assertEqual(result.status, 0, result.err)
        self.assertIn("a report does not run", (self.run_ / "report.html").read_text(encoding="utf-8"))
        self.assertNotIn("their_block", sys.modules)

    def test_the_flag_lets_it_be_imported_from_the_current_directory(self):
        result = toy_run.command("--trust-code", "fill", f"--model={self.run_}", "the [MASK] barks")
        self.assertEqual(result.status, 0, result.err)
        self.assertIn("their_block", sys.modules)

    @parameterized.parameters({"trust_code": True}, {"model.block": CODE})
    def test_a_config_trusts_its_init_by_the_setting_or_by_naming_the_code(self, **trust):
        config = toy_run.config({"train.steps": 1, "init": self.run_, "tokenizer.kind": None} | trust)
        self.assertEqual(mlm.train(config, toy_run.scratch()).architecture.block, CODE)

    def test_a_resumed_run_imports_only_what_the_config_names(self):
        workdir = edited(toy_run.copy(up_to=8), lambda record: record["architecture"].update(block=CODE))
        self.assert_refused(*toy_run.flags(), f"--workdir={workdir}")

    def test_a_heads_task_is_guarded_in_a_run_and_in_both_exports(self):
        workdir = edited(toy_run.unbroken()[0], lambda record: record["heads"]["masked_lm"].update(task=CODE))
        self.assert_refused("fill", f"--model={workdir}", "[MASK]")
        model = mlm.load(workdir, trust_code=True)
        with self.assertRaisesRegex(mlm.UserError, "ONNX graph cannot hold"):
            model.export(workdir / "onnx", format="onnx")
        model.export(workdir / "hf")
        model.export(workdir / "onnx", format="onnx", task="embed")
        manifest = json.loads((file := workdir / "onnx" / "export.json").read_text())
        manifest["heads"]["embed"]["task"] = CODE
        file.write_text(json.dumps(manifest))
        for kind in ("hf", "onnx"):
            self.assert_refused("fill", f"--model={workdir / kind}", "[MASK]")


if __name__ == "__main__":
    absltest.main()
