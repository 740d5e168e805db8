import ast
from pathlib import Path

from absl.testing import absltest

ROOT = Path(__file__).resolve().parents[1]


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parsed(pattern):
    return {str(file.relative_to(ROOT)): ast.parse(file.read_bytes()) for file in ROOT.glob(pattern)}


class ConventionsTest(absltest.TestCase):
    def test_jax_s_private_modules_are_imported_only_to_join_several_hosts(self):
        def users(nodes_of):
            trees = parsed("mlm/**/*.py").items()
            private = ("jax._", "jaxlib._")
            return {
                name for name, tree in trees if any(n.startswith(private) for n in imported(nodes_of(tree)))
            }

        self.assertEmpty(users(lambda tree: tree.body))
        self.assertEqual(users(ast.walk), {"mlm/runtime/cluster.py", "mlm/runtime/hosts.py"})

    def test_every_test_file_runs_alone_without_pytest(self):
        for name, tree in parsed("tests/**/*.py").items():
            if name.endswith("_test.py"):
                self.assertEndsWith(ast.unparse(tree.body[-1]), "absltest.main()", name)
            if name != "tests/conftest.py":
                self.assertNotIn("pytest", {each.split(".")[0] for each in imported(ast.walk(tree))}, name)


if __name__ == "__main__":
    absltest.main()
