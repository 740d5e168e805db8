import json
import os
import re
import shutil
import sys
import tempfile
from unittest import mock

import nbformat
from absl.testing import absltest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from tests import recipes, toy_run
from tests.marks import slow

NOTEBOOK = toy_run.ROOT / "notebooks/mlm.ipynb"
COLAB = os.environ.get("MLM_TESTS_COLAB_PYTHON")  # One with the versions in colab.txt, as `.ci/run` makes it.
BEFORE = "import numpy  # As Colab has, before any cell runs."
AFTER = "assert importlib.metadata.version('numpy') == numpy.__version__"

SHORT_ROWS = """
import mlm

def get_config(size):
    config = mlm.load_config(f"mlm_base:{size}")
    config.data.length, config.tokenizer.kind, config.compute.precision = 16, "wordpiece", "float32"
    return config
"""  # With these the step is that of `toy_run.learnt`, which is compiled once for both.


def run_all(directory, but=(), **form):
    """Fills in the form as Colab does, runs the cells in a new kernel, and returns all that they showed.

    The cells of the verbs in `but` are left out.
    """
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if not any(f'mlm("{verb}"' in cell.source for verb in but)]
    notebook.cells = [nbformat.v4.new_code_cell(BEFORE), *cells, nbformat.v4.new_code_cell(AFTER)]
    for cell in notebook.cells:
        for field, value in form.items():
            cell.source = re.sub(rf"(?m)^{field} = .*(?=  # @param)", f"{field} = {value!r}", cell.source)
    environment = {"IPYTHONDIR": str(directory / "ipython"), "TMPDIR": str(directory)}
    if not COLAB:  # This Python has the requirements, and without an index pip can only confirm that.
        environment["PIP_NO_INDEX"] = "1"
    with tempfile.TemporaryDirectory() as sockets, mock.patch.dict(os.environ, environment):
        kernels = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        kernels.kernel_spec.argv[0] = COLAB or sys.executable
        NotebookClient(notebook, km=kernels, timeout=900).execute(cwd=directory, cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def losses(workdir):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines if "loss" in line]


class NotebookTest(absltest.TestCase):
    def test_its_form_offers_shipped_recipes(self):
        code = "\n".join(cell.source for cell in nbformat.read(NOTEBOOK, as_version=4).cells)
        ((usual, offered),) = re.findall(r'(?m)^RECIPE = "(.*)"  # @param (.*)', code)
        self.assertContainsSubset([usual, *json.loads(offered)], recipes.NAMES)

    def test_it_is_valid_and_stores_no_outputs(self):
        nbformat.validate(notebook := nbformat.read(NOTEBOOK, as_version=4))
        self.assertFalse(
            [cell for cell in notebook.cells if cell.get("outputs") or cell.get("execution_count")]
        )

    @slow
    def test_it_runs_to_the_end_and_resumes_after_a_disconnect(self):
        directory = toy_run.scratch()
        folder = directory / "my runs"
        (recipe := directory / "short_rows.py").write_text(SHORT_ROWS)
        form = {
            "SOURCE": str(toy_run.ROOT),
            "FOLDER": folder.name,
            "TEXT": str(toy_run.texts()[0]),
            "RECIPE": str(recipe),
            "STEPS": 104,  # A checkpoint comes after 100.
            "FINE_TUNING_STEPS": 2,
            "BLANK": "the cat [MASK] on green grass .",
        }
        outputs = run_all(directory, **form)
        self.assertLen([output for output in outputs if "image/png" in output.get("data", {})], 2)
        self.assertIn("meows", printed(outputs))
        self.assertIn("model.safetensors", printed(outputs))
        unbroken = losses(folder / "pretrained")

        shutil.rmtree(folder / "pretrained/checkpoints/104")
        said = printed(run_all(directory, but=("fill", "predict"), **form))  # These write nothing.
        self.assertIn("after step 100 of 104", said)
        self.assertIn("classifier has finished its 2 steps already", said)
        self.assertEqual(losses(folder / "pretrained"), unbroken)


if __name__ == "__main__":
    absltest.main()
