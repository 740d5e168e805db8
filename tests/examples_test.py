import ast
import os
import subprocess
import sys

from absl.testing import absltest, parameterized

from tests import toy_run
from tests.marks import slow

EXAMPLES = {path.stem: path for path in (toy_run.ROOT / "examples").glob("*.py")}
PRINTS = {
    "new_block": r"Held-out loss: [45]\.\d+",
    "new_task": r"\[2, 5\]",
    "optax_optimizer": r"held-out loss [56]\.\d+",
    "own_loop": r"held-out loss [45]\.\d+",
    "probe_callback": r"step 20: .* nats\nstep 40: .* nats",
}


class ExamplesTest(parameterized.TestCase):
    @parameterized.parameters(*EXAMPLES)
    def test_it_is_short_and_imports_only_what_the_reference_lists(self, name):
        source = EXAMPLES[name].read_text()
        self.assertLess(source.count("\n"), 60)
        reference = (toy_run.ROOT / "docs/reference/python.md").read_text()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mlm"):
                for each in node.names:
                    self.assertIn(f"{node.module}.{each.name}", reference)

    @parameterized.parameters(*EXAMPLES)
    @slow
    def test_it_runs_as_a_script(self, name):
        environment = os.environ | {"PYTHONPATH": str(toy_run.ROOT)}
        command = [sys.executable, EXAMPLES[name]]
        done = subprocess.run(command, cwd=toy_run.scratch(), env=environment, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, PRINTS[name])


if __name__ == "__main__":
    absltest.main()
