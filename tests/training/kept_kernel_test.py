import json
import signal
from unittest import mock

from absl.testing import absltest

from mlm.models.kernels import FUSED
from mlm.runtime import choices
from mlm.runtime.mesh import Mesh
from tests import toy_run
from tests.marks import slow


class AsGpu:
    """The CPU, under another name."""

    platform, device_kind, compute_capability = "gpu", "a GPU", "9.0"

    def memory_stats(self):
        return None


class KeptKernelTest(absltest.TestCase):
    @slow
    def test_a_run_times_the_kernels_on_its_own_rows_and_resumes_with_the_one_that_it_took(self):
        def mesh_of_gpus(mesh, *arguments, real=Mesh.__init__):
            real(mesh, *arguments)
            mesh.device = AsGpu()

        def interpreted(kernel):
            return kernel._replace(
                attend=lambda *x, **options: kernel.attend(*x, **options | {"interpret": True})
            )

        self.enter_context(mock.patch.object(Mesh, "__init__", mesh_of_gpus))
        self.enter_context(mock.patch.dict(FUSED, {name: interpreted(each) for name, each in FUSED.items()}))
        self.enter_context(mock.patch("mlm.training.costs.flops.peak_flops", return_value=1e12))
        seconds = {"pallas": 2, "cudnn": 1, "plain": 3}
        timing = mock.Mock(side_effect=lambda _, samples, compute: seconds[compute.attention])
        self.enter_context(mock.patch.object(choices, "attention_seconds", timing))
        workdir, settings = toy_run.scratch(), {"compute.precision": "bfloat16", "train.steps": 4}

        with toy_run.signalled(signal.SIGTERM, during=2):
            self.assertIn("cudnn attention", toy_run.train(workdir, settings).err)
        self.assertEqual([sample.segments.shape for sample in timing.call_args.args[1]], [(16, 16)])
        self.assertEqual(json.loads((workdir / "attention.json").read_text()), {"a GPU, bfloat16": "cudnn"})

        seconds["pallas"] = 0.1
        resumed = toy_run.train(workdir, settings)
        self.assertRegex(resumed.err, r"(?s)cudnn attention.*Resuming")
        self.assertEqual((resumed.status, timing.call_count), (0, 3))


if __name__ == "__main__":
    absltest.main()
