"""The runner that an ONNX export carries, against mlm itself."""

import dataclasses
import json
import random
import subprocess
import sys

import numpy as np
from absl.testing import absltest, parameterized

from mlm.hub.onnx.runner import Model
from tests import toy_run
from tests.inference.export_test import exported, original, with_head
from tests.text.tokenizers.awkward import AWKWARD_TEXTS

_RANDOM = random.Random(0)
TEXTS = [*AWKWARD_TEXTS, "", *("".join(_RANDOM.choices("abcdef12  ,.", k=k)) for k in range(1, 200, 13))]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
WITHOUT_MLM = """
import runpy, sys
sys.modules.update(dict.fromkeys(["mlm", "jax", "flax", "onnx", "scipy", "torch", "transformers"]))
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


class RunnerTest(parameterized.TestCase):
    def assert_same(self, found, expected):
        if isinstance(found, dict):
            self.assertCountEqual(found, expected.keys() - {"id"})
            found, expected = list(found.values()), [expected[name] for name in found]
        if isinstance(found, list):
            for pair in zip(found, expected, strict=True):
                self.assert_same(*pair)
        else:
            self.assertAlmostEqual(found, expected, delta=1e-4 if isinstance(found, float) else None)

    def check(self, folder, model, inputs):
        runner = Model(folder)
        for given, expected in zip(inputs, model.predict(inputs), strict=True):
            found = runner.predict(*[given] if isinstance(given, str) else given)
            self.assert_same(found, dataclasses.asdict(expected))

    @parameterized.parameters(
        ("single", TEXTS),
        ("single", PAIRS),
        ("multiple", TEXTS),
        ("number", PAIRS),
        ("tag", TEXTS),
        ("answer", PAIRS),
    )
    def test_it_predicts_as_mlm_does_on_long_and_awkward_texts(self, kind, inputs):
        self.check(exported(kind), original(kind), inputs)

    def test_it_abstains_as_mlm_does(self):
        model = with_head("answer", "answer", abstains=True, output_length=2, prefix="q ")
        model.export(out := toy_run.scratch(), format="onnx")
        self.check(out, model, PAIRS)

    def test_it_embeds_with_the_prefixes_and_without_mlm(self):
        model = with_head("bare", "embed", prefix="q ", document_prefix="d ")
        model.export(out := toy_run.scratch(), format="onnx")
        np.testing.assert_allclose(
            Model(out).embed("a", query=True), model.embed(["a"], query=True)[0], atol=1e-5
        )
        command = [sys.executable, "-c", WITHOUT_MLM, out / "run.py"]
        lines = subprocess.check_output(command, input="\ufeffa\tcat\r\n\r\nköln\r\n".encode()).splitlines()
        found = [json.loads(line)["vector"] for line in lines]
        np.testing.assert_allclose(found, model.embed(["a\tcat", "", "köln"]), atol=1e-5)
        self.assertIn("python run.py", (out / "README.md").read_text())


if __name__ == "__main__":
    absltest.main()
