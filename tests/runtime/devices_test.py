import os
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jaxlib
from absl.testing import absltest, parameterized
from jax.experimental.pallas import tpu as pallas_tpu

from mlm.errors import UserError
from mlm.runtime.devices import ACCELERATORS, GIB, check_accelerator, find_accelerator, peak_flops
from tests import toy_run


def peak(kind, dtype=jnp.bfloat16):
    return peak_flops(types.SimpleNamespace(device_kind=kind), dtype)


class DevicesTest(parameterized.TestCase):
    def test_each_is_found_by_its_name_and_by_its_kind(self):
        for name, device in ACCELERATORS.items():
            for typed in (name, name.upper(), device.device_kind):
                self.assertIs(find_accelerator(typed), device)
            self.assertEqual(peak_flops(device, jnp.float16), 1e12 * device.half_teraflops)

    @parameterized.parameters(
        ("a100", "a100-40gb or a100-80gb"), ("h1000", "did you mean h100"), ("", "choose from t4")
    )
    def test_an_unclear_name_gets_the_candidates(self, typed, message):
        with self.assertRaisesRegex(UserError, message):
            find_accelerator(typed)

    def test_a_kind_is_not_taken_for_one_that_it_begins_with(self):
        self.assertEqual(peak("NVIDIA H100 PCIe"), 756e12)
        self.assertEqual(peak("TPU v5 lite"), 197e12)
        self.assertEqual(peak("NVIDIA A100 80GB PCIe"), 312e12)
        for unknown in ("cpu", "NVIDIA L40", "TPU v4 lite", "NVIDIA GeForce RTX 4090 Laptop GPU"):
            self.assertIsNone(peak(unknown))

    def test_the_peak_follows_the_precision(self):
        peaks = [peak("Tesla T4", dtype) for dtype in (jnp.float16, jnp.bfloat16, jnp.float32)]
        self.assertEqual(peaks, [65e12, 8.1e12, 8.1e12])

    # JAX rates v3 at 140 TFLOP/s a chip, where Google's Cloud TPU manual has 123.
    @parameterized.parameters(
        ("v2", 1, 0.08),
        ("v3", 1, 0.13),
        ("v4", 2, 0.01),
        ("v5e", 1, 0.01),
        ("v5p", 2, 0.01),
        ("v6e", 1, 0.01),
        ("v7x", 1, 0.01),
    )
    def test_tpus_agree_with_the_figures_that_jax_has_for_each_core(self, name, cores, tolerance):
        ours = find_accelerator(name)
        device = jax.sharding.AbstractDevice(ours.device_kind, cores, "tpu")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)):
            core = pallas_tpu.get_tpu_info()
        self.assertAlmostEqual(
            peak(ours.device_kind) / (cores * core.bf16_ops_per_second), 1, delta=tolerance
        )
        self.assertAlmostEqual(ours.gibibytes * GIB / (cores * core.hbm_capacity_bytes), 1, delta=tolerance)


class PluginsTest(parameterized.TestCase):
    """A plug-in here is only its metadata, so no device is ever looked for."""

    def setUp(self):
        super().setUp()
        self.site = Path(self.create_tempdir())
        self.enter_context(mock.patch.object(sys, "path", [str(self.site)]))
        self.enter_context(mock.patch.dict(os.environ)).pop("CUDA_VISIBLE_DEVICES", None)
        jax.devices()
        self.addCleanup(jax.config.update, "jax_platforms", jax.config.jax_platforms)
        jax.config.update("jax_platforms", None)
        self.install("jaxlib", jaxlib.__version__)

    def install(self, name, version):
        (folder := self.site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    @parameterized.parameters(
        ("jax-cuda12-plugin", "0.7.2", r"0.7.2 does not match jaxlib .*jax\[cuda12\]==.*JAX_PLATFORMS=cpu"),
        ("jax_cuda13_pjrt", "0.7.2", r"does not match jaxlib .*jax\[cuda13\]=="),
        ("jax-cuda12-plugin", jaxlib.__version__, "found no device.*driver"),
        ("libtpu", "0.0.17", r"found no device.*jax\[tpu\]=="),
    )
    def test_a_plug_in_that_is_not_used_stops_training_unless_the_cpu_was_asked_for(
        self, name, version, message
    ):
        self.assertIsNone(check_accelerator())
        self.install(name, version)
        with self.assertRaisesRegex(UserError, message):
            check_accelerator()
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            self.assertIsNone(check_accelerator())
        with mock.patch.object(jax, "default_backend", return_value="gpu"):
            self.assertIsNone(check_accelerator())
        jax.config.update("jax_platforms", "cpu")
        self.assertIsNone(check_accelerator())


class TrainingTest(absltest.TestCase):
    def test_the_run_stops_before_it_makes_anything(self):
        workdir = toy_run.scratch() / "run"
        with mock.patch("mlm.training.run.check_accelerator", side_effect=UserError("libtpu is installed")):
            result = toy_run.train(workdir)
        self.assertEqual(
            (result.status, result.err, workdir.exists()), (2, "error: libtpu is installed\n", False)
        )


if __name__ == "__main__":
    absltest.main()
