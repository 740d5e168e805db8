import dataclasses
import types
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
from absl.testing import absltest, parameterized

from mlm.console import log
from mlm.errors import UserError
from mlm.models import kernels
from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.runtime import choices
from mlm.runtime.devices import find_accelerator

ARCHITECTURE = Architecture(
    vocab_size=1_000,
    layers=2,
    width=32,
    heads=2,
    head_width=16,
    ffn_width=64,
    embedding_width=32,
    max_length=128,
)
CPU = types.SimpleNamespace(platform="cpu", device_kind="cpu")
TPU = types.SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
BUCKETS = {"relative_positions": "buckets", "relative_buckets": 32, "relative_distance": 128}


def gpu(capability="8.0"):
    return types.SimpleNamespace(platform="gpu", device_kind="any", compute_capability=capability)


class ChooseComputeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.fault = self.enter_context(mock.patch.object(choices, "kernel_fault", return_value=""))

    @parameterized.parameters(
        (gpu("8.0"), "pallas"), (gpu("12.0"), "pallas"), (gpu("gfx942"), "pallas"), (TPU, "splash")
    )
    def test_accelerators_get_bfloat16_and_their_kernel(self, device, kernel):
        compute = choices.choose_compute(ARCHITECTURE, 128, device)
        self.assertEqual(compute, Compute(jnp.bfloat16, jnp.bfloat16, kernel))

    @parameterized.parameters(
        ("avx2 avx512f", EXACT), ("avx2 avx512_bf16", Compute(jnp.bfloat16, jnp.float32))
    )
    def test_a_cpu_gets_bfloat16_only_with_its_instructions(self, flags, expected):
        features = Path(self.create_tempfile(content=f"flags : {flags}\n"))
        with mock.patch.object(choices, "Path", return_value=features), self.assertNoLogs(log):
            self.assertEqual(choices.choose_compute(ARCHITECTURE, 128, CPU), expected)

    @parameterized.parameters("7.0", "7.5")
    def test_older_gpus_get_float16_with_float32_results(self, capability):
        compute = choices.choose_compute(ARCHITECTURE, 128, gpu(capability))
        self.assertEqual(compute, Compute(jnp.float16, jnp.float32))

    def test_neither_the_length_nor_a_window_is_an_obstacle(self):
        local = dataclasses.replace(ARCHITECTURE, window=4)
        self.assertEqual(choices.choose_compute(local, 100, gpu()).attention, "pallas")

    def test_settings_overrule_the_device(self):
        self.assertEqual(choices.choose_compute(ARCHITECTURE, 128, TPU, "float32", "plain"), EXACT)
        self.assertEqual(
            choices.choose_compute(ARCHITECTURE, 128, gpu("7.5"), "bfloat16").dtype, jnp.bfloat16
        )

    @parameterized.parameters(
        ({}, 128, gpu("7.5"), "are for bfloat16, not float16"),
        ({"attention_dropout": 0.1}, 128, TPU, "model.attention_dropout"),
        ({}, 128, find_accelerator("v3"), "TPU v4 or later"),
        (BUCKETS, 128, gpu(), "buckets positions"),
    )
    def test_an_obstacle_is_logged_or_refused(self, options, length, device, reason):
        architecture = dataclasses.replace(ARCHITECTURE, **options)
        with self.assertLogs(log) as logged:
            self.assertEqual(choices.choose_compute(architecture, length, device).attention, "plain")
        self.assertRegex(logged.output[0], f"Using plain attention: .*{reason}")
        with self.assertRaisesRegex(UserError, f"compute.attention=fused .*{reason}"):
            choices.choose_compute(architecture, length, device, attention="fused")

    def test_a_cpu_refuses_fused_attention(self):
        with self.assertRaisesRegex(UserError, "need a GPU or a TPU"):
            choices.choose_compute(ARCHITECTURE, 128, CPU, attention="fused")

    def test_nothing_is_tried_on_a_device_that_is_only_named(self):
        self.fault.return_value = "the splash kernel fails here"
        self.assertEqual(
            choices.choose_compute(ARCHITECTURE, 128, find_accelerator("v5e")).attention, "splash"
        )

    def test_a_faulty_kernel_gives_way_to_plain_attention(self):
        self.fault.return_value = "the pallas kernel is off by 50% here"
        with self.assertLogs(log) as logged:
            self.assertEqual(choices.choose_compute(ARCHITECTURE, 128, gpu()), Compute(*[jnp.bfloat16] * 2))
        self.assertIn("off by 50%", logged.output[0])


def sound(query, key, value, segments, window, interpret):
    return kernels.document_attention(query, key, value, segments, EXACT, window=window)


def leaky(query, key, value, segments, **options):
    return sound(query, key, value, jnp.ones_like(segments), **options)


def not_finite_in_windows(*inputs, window, interpret):
    return sound(*inputs, window, interpret) * (jnp.nan if window else 1)


def unsupported(*_, **options):
    raise RuntimeError("out of shared memory\nand a long trace")


class KernelFaultTest(parameterized.TestCase):
    @parameterized.parameters(
        (sound, 4, "^$"),
        (leaky, 0, r"is off by \d+% here"),
        (not_finite_in_windows, 4, "is off by nan"),
        (unsupported, 0, r"fails here \(out of shared memory\)"),
    )
    def test_a_kernel_is_tried_against_plain_attention(self, kernel, window, verdict):
        architecture = dataclasses.replace(ARCHITECTURE, window=window)
        with mock.patch.dict(kernels.FUSED, pallas=kernels.Kernel(kernel, 16)):
            self.assertRegex(choices.kernel_fault(architecture, 16, Compute(attention="pallas")), verdict)


class CompilerOptionsTest(absltest.TestCase):
    def test_only_cpus_have_any(self):
        self.assertNotEmpty(choices.compiler_options(CPU))
        self.assertEmpty(choices.compiler_options(gpu()))

    def test_options_that_xla_does_not_know_are_done_without(self):
        with mock.patch.dict(choices._CPU_COMPILER_OPTIONS, xla_cpu_withdrawn_option=True):
            self.assertEmpty(choices.compiler_options(CPU))


if __name__ == "__main__":
    absltest.main()
