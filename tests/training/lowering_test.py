import functools
import json
import subprocess
import sys
from pathlib import Path

from absl.testing import absltest, parameterized

from tests import toy_run
from tests.marks import slow


@functools.cache
def seen():
    out = toy_run.scratch() / "seen.json"
    command = [sys.executable, "-m", "tests.training.lowering", out]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3_000:]
    return json.loads(out.read_text())


@slow
class LoweringTest(parameterized.TestCase):
    """Like layers share a kernel. Pallas has three for a kind of layer, and splash two at this length."""

    @parameterized.parameters(("cuda", 3, "64x512x12x64"), ("tpu", 2, "64x(1x)?12x512x64"))
    def test_the_base_step_lowers_with_its_kernel(self, platform, count, shape):
        self.assertRegex(" ".join(seen()[f"mlm_base {platform}"]), f"^({shape} ?){{{count}}}$")

    @parameterized.parameters(("cuda", 6, "16x512x6x64"), ("tpu", 4, r"16x(\dx)?6x512x64"))
    def test_with_local_layers_on_a_mesh_each_device_gets_its_rows_and_heads(self, platform, count, shape):
        self.assertRegex(" ".join(seen()[f"modernbert {platform}"]), f"^({shape} ?){{{count}}}$")

    @parameterized.parameters(("bert", r"64x\d+x12x64"), ("t5", r"\d+x512x6x64"))
    def test_dropout_and_a_bias_do_not_keep_a_recipe_from_the_kernel(self, recipe, shape):
        self.assertRegex(" ".join(seen()[f"{recipe} cuda"]), f"^({shape} ?){{3}}$")

    @parameterized.parameters("mlm_base", "modernbert", "bert", "t5")
    def test_no_large_product_on_an_h100_has_float32_operands(self, recipe):
        products = [line.split()[1:3] for line in seen()[f"{recipe} cuda work"] if line.startswith("dot")]
        self.assertNotEmpty(products)
        self.assertEmpty([each for each in products if not all(x.endswith("xbf16") for x in each)])

    def test_on_an_h100_no_activation_is_transposed_and_only_embeddings_and_targets_are_gathered(self):
        work = [line.split() for line in seen()["mlm_base cuda work"]]
        transposed = {line[1] for line in work if line[0] == "transpose"}
        self.assertContainsSubset(transposed, {"2048x768xf32", "768x2048xf32"})  # Muon's.
        gathered = {line[-1] for line in work if line[0] == "gather"}
        self.assertEqual({x for x in gathered if not x.startswith(("64x77x", "4928x"))}, {"64x512x768xf32"})

    def test_a_step_with_a_bias_lowers_to_cudnn_on_a_mesh(self):
        self.assertEqual(seen()["cudnn calls"], ["fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"])

    @parameterized.parameters("pallas", "cudnn", "splash")
    def test_a_kernel_on_a_mesh_gives_the_plain_gradients(self, kernel):
        self.assertLess(seen()[kernel], 1e-5)

    def test_the_chunked_loss_moves_no_rows_and_only_the_edge_of_the_vocabulary(self):
        self.assertLess(seen()["loss"]["error"], 1e-5)
        # 1,000 ids are padded to 1,024, so the second half starts 12 ids later.
        self.assertContainsSubset(seen()["loss"]["moved"], ["12", "12,16"])


if __name__ == "__main__":
    absltest.main()
