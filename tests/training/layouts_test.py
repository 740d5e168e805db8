import functools
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
from absl.testing import absltest, parameterized

from tests import toy_run
from tests.marks import slow
from tests.training.eight_devices import CASES, LAYOUTS, PRETRAINING, RATE

WITH_MUON = {"mlm_base"}  # Its update needs whole matrices.


@functools.cache
def finished():
    out = toy_run.scratch() / "seen.pickle"
    command = [sys.executable, "-m", "tests.training.eight_devices", out]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    return out, subprocess.run(command, cwd=toy_run.ROOT, env=environment, capture_output=True, text=True)


@functools.cache
def seen():
    out, result = finished()
    assert result.returncode == 0, result.stderr
    return pickle.loads(out.read_bytes())


def named(layout):
    return [name for name, each in PRETRAINING if each == layout]


@slow
class EightDevicesTest(parameterized.TestCase):
    @parameterized.parameters(CASES)
    def test_a_layout_gives_the_losses_and_updates_of_one_device_also_from_anothers_checkpoint(
        self, name, layout
    ):
        actual, expected = seen()[name, layout], seen()[name, "one"]
        np.testing.assert_allclose(actual["figures"], expected["figures"], rtol=2e-5)
        for weight, after in expected["state"].weights.items():
            # A key's bias has no effect, and Adam blows the rounding in its gradient up to whole steps.
            if not weight.endswith("key.bias"):
                error, update = actual["state"].weights[weight] - after, after - expected["first"][weight]
                self.assertLessEqual(np.linalg.norm(error), 2e-3 * max(np.linalg.norm(update), RATE), weight)
        close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
        jax.tree.map(close, actual["state"].optimizer, expected["state"].optimizer)

    @parameterized.parameters(*LAYOUTS)
    def test_new_weights_do_not_depend_on_the_layout(self, layout):
        np.testing.assert_equal(seen()["first"][layout], seen()["mlm_base", "one"]["first"])

    @parameterized.parameters(*named("shards"))
    def test_a_fully_sharded_device_holds_about_an_eighth_from_the_start(self, name):
        for share in ("first_share", "share"):  # In so narrow a model, norms and biases count for something.
            self.assertBetween(seen()[name, "shards"][share], 1 / 8, 1 / 6.5)

    @parameterized.parameters(*named("data"))
    def test_data_parallelism_only_adds_up_gradients_and_sums(self, name):
        found = {(kind, has_rows) for kind, _, has_rows in seen()[name, "data"]["collectives"]}
        map_sharded = {("all-gather", False)} if name in WITH_MUON else set()
        self.assertEqual(found, {("all-reduce", False)} | map_sharded)

    @parameterized.parameters(*named("shards"))
    def test_full_sharding_gathers_weights_and_adds_up_gradients_but_moves_no_activations(self, name):
        run = seen()[name, "shards"]
        found = {(kind.replace("reduce-scatter", "all-reduce"), rows) for kind, _, rows in run["collectives"]}
        map_sharded = {("all-to-all", False)} if name in WITH_MUON else set()
        self.assertEqual(found, {("all-gather", False), ("all-reduce", False)} | map_sharded)
        gathered = {shape for kind, shape, _ in run["collectives"] if kind == "all-gather"}
        self.assertContainsSubset(gathered, {x.shape for x in jax.tree.leaves(run["state"])})

    @parameterized.parameters((name, layout) for layout in ("tensor", "mixed") for name in named(layout))
    def test_tensor_parallelism_never_puts_a_layers_matrix_or_the_vocabularys_together(self, name, layout):
        run = seen()[name, layout]
        table = run["first"]["encoder.embeddings.tokens.embedding"]
        up = run["first"]["encoder.blocks.0.ffn.up.kernel"]
        for kind, shape, has_rows in run["collectives"]:
            if kind == "all-gather" and not has_rows and len(shape) > 1:
                self.assertNotIn(shape[-2:], (up.shape, up.shape[::-1]))
                # The table may be padded, and with an odd number of rows it is its width that is cut.
                if len(table) <= shape[-2] < len(table) + 4:
                    self.assertLessEqual(shape[-1] * LAYOUTS[layout]["mesh.tensor"], table.shape[1], shape)
                # Only the heads' own layers are square and whole, and only shards are joined to make them.
                is_square = shape == (len(up), len(up))
                self.assertFalse(layout == "tensor" and is_square and name not in WITH_MUON, shape)
        self.assertIn(("all-reduce", True), {(kind, has_rows) for kind, _, has_rows in run["collectives"]})

    def test_the_compiler_never_gives_up_on_a_sharding(self):
        self.assertNotEmpty(seen())
        self.assertNotIn("involuntary full rematerialization", finished()[1].stderr.lower())

    def test_bfloat16_runs_on_sharded_weights(self):
        np.testing.assert_allclose(
            seen()["bfloat16"]["figures"], seen()["mlm_base", "one"]["figures"], rtol=0.05
        )

    def test_thirteen_rows_in_batches_of_eight_count_once_each(self):
        sharded, singly = seen()["evaluated"]
        self.assertIn("loss", singly)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), sharded, singly)


if __name__ == "__main__":
    absltest.main()
