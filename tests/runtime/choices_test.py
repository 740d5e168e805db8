import dataclasses
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from mlm.console import log
from mlm.errors import UserError
from mlm.models import kernels
from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.models.kernels import FUSED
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
SAMPLES = [choices.Sample(1.0, np.ones((2, 16), np.int32))]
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
        ("avx2 avx512f", Compute(for_cpu=True)), ("avx2 avx512_bf16", Compute(jnp.bfloat16, for_cpu=True))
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
        (BUCKETS, 128, TPU, "buckets positions"),
    )
    def test_an_obstacle_is_warned_of_or_refused(self, options, length, device, reason):
        architecture = dataclasses.replace(ARCHITECTURE, **options)
        with self.assertLogs(log) as logged:
            self.assertEqual(choices.choose_compute(architecture, length, device).attention, "plain")
        self.assertRegex(logged.output[0], f"WARNING.*using plain attention: .*{reason}")
        with self.assertRaisesRegex(UserError, f"compute.attention=fused .*{reason}"):
            choices.choose_compute(architecture, length, device, attention="fused")

    def test_a_cpu_refuses_fused_attention(self):
        with self.assertRaisesRegex(UserError, "need a GPU or a TPU"):
            choices.choose_compute(ARCHITECTURE, 128, CPU, attention="fused")

    @parameterized.parameters(
        ({"attention_dropout": 0.1},), (BUCKETS,), (BUCKETS | {"attention_dropout": 0.1},)
    )
    def test_on_a_gpu_neither_dropout_nor_a_bias_is_an_obstacle(self, options):
        with self.assertNoLogs(log):
            compute = choices.choose_compute(dataclasses.replace(ARCHITECTURE, **options), 128, gpu())
        self.assertEqual(compute.attention, "pallas")

    def test_a_faulty_kernel_gives_way_to_the_next_and_the_last_to_plain_attention(self):
        self.fault.side_effect = ["the pallas kernel is off by 50% here", ""]
        with self.assertLogs(log, "WARNING") as logged:
            self.assertEqual(choices.choose_compute(ARCHITECTURE, 128, gpu()).attention, "cudnn")
        self.assertIn("off by 50% here, and is left out", logged.output[0])
        self.fault.side_effect = ["the pallas kernel is off by 50% here", "the cudnn kernel fails here"]
        with self.assertLogs(log, "WARNING") as logged:
            self.assertEqual(choices.choose_compute(ARCHITECTURE, 128, gpu()), Compute(*[jnp.bfloat16] * 2))
        self.assertRegex(logged.output[0], "off by 50%.*cudnn kernel fails")

    def raced(self, seconds, architecture=ARCHITECTURE, **options):
        with mock.patch.object(choices, "attention_seconds", lambda *_: seconds[_[-1].attention]):
            return choices.choose_compute(architecture, 16, gpu(), samples=SAMPLES, **options).attention

    def test_the_fastest_that_passes_its_trial_is_taken(self):
        seconds = {"pallas": 3, "cudnn": 2, "plain": 4}
        self.assertEqual(self.raced(seconds), "cudnn")
        self.assertEqual(
            self.raced(seconds, dataclasses.replace(ARCHITECTURE, attention_dropout=0.1)), "pallas"
        )
        self.fault.side_effect = ["", "the cudnn kernel is off by 100% here"]
        self.assertEqual(self.raced(seconds), "pallas")

    def test_plain_attention_must_win_clearly_and_then_says_so(self):
        self.assertEqual(self.raced({"pallas": 1, "cudnn": np.inf, "plain": 0.95}), "pallas")
        seconds = {"pallas": 2e-9, "cudnn": np.inf, "plain": 1e-9}
        with self.assertLogs(log, "WARNING") as logged:
            self.assertEqual(self.raced(seconds), "plain")
        self.assertRegex(logged.output[0], "fastest.*pallas 2 ns, cudnn failed, plain 1 ns")
        self.assertEqual(self.raced(seconds, attention="fused"), "pallas")

    def test_a_kept_choice_is_not_timed_again_but_must_still_pass_its_trial(self):
        for kept in ("pallas", "cudnn", "plain"):
            self.assertEqual(self.raced({}, kept=kept), kept)
        self.fault.side_effect = ["the cudnn kernel fails here", ""]
        self.assertEqual(self.raced({"pallas": 1, "plain": 2}, kept="cudnn"), "pallas")


class NamedDeviceTest(absltest.TestCase):
    def test_nothing_is_run_on_a_device_that_is_only_named(self):
        with mock.patch.object(choices, "attention_error", side_effect=AssertionError):
            compute = choices.choose_compute(ARCHITECTURE, 128, find_accelerator("v5e"))
        self.assertEqual(compute.attention, "splash")

    def test_a_jax_without_the_kernel_s_backend_gives_a_warning(self):
        with replaced_by(unsupported), self.assertLogs(log, "WARNING") as logged:
            compute = choices.choose_compute(ARCHITECTURE, 128, find_accelerator("h100"))
        self.assertEqual(compute.attention, "plain")
        self.assertIn("the pallas kernel fails here", logged.output[0])


def replaced_by(attend):
    return mock.patch.dict(FUSED, pallas=FUSED["pallas"]._replace(attend=attend, multiple=16))


def sound(query, key, value, segments, interpret, **options):
    return kernels.document_attention(query, key, value, segments, EXACT, **options)


def leaky(query, key, value, segments, **options):
    return sound(query, key, value, jnp.ones_like(segments), **options)


def not_finite_in_windows(*inputs, window, interpret):
    return sound(*inputs, interpret, window=window) * (jnp.nan if window else 1)


def without_dropout(*inputs, drop, **options):
    return sound(*inputs, **options)


def bias_never_learns(*inputs, bias, **options):
    """As cuDNN does in JAX 0.10, for a bias that differs between rows."""
    return sound(*inputs, bias=jax.lax.stop_gradient(bias), **options)


def unsupported(*_, **options):
    raise RuntimeError("out of shared memory\nand a long trace")


class KernelFaultTest(parameterized.TestCase):
    @parameterized.parameters(
        (sound, {"window": 4}, "^$"),
        (sound, BUCKETS | {"attention_dropout": 0.1}, "^$"),
        (leaky, {}, r"is off by \d+% here"),
        (not_finite_in_windows, {"window": 4}, "is off by nan"),
        (without_dropout, {"attention_dropout": 0.1}, r"is off by \d+% here"),
        (bias_never_learns, BUCKETS, "is off by 100% here"),
        (unsupported, {}, r"fails here \(out of shared memory\)"),
    )
    def test_a_kernel_is_tried_against_plain_attention(self, kernel, options, verdict):
        architecture = dataclasses.replace(ARCHITECTURE, **options)
        with replaced_by(kernel):
            self.assertRegex(choices.kernel_fault(architecture, [16], Compute(attention="pallas")), verdict)

    def test_time_is_counted_for_each_token_over_all_layers_and_phases(self):
        local = dataclasses.replace(ARCHITECTURE, layers=4, window=4)
        samples = [
            choices.Sample(0.75, np.ones((2, 16), int)),
            choices.Sample(0.25, np.ones((1, 64), int)),
        ]
        with mock.patch.object(choices.timeit, "repeat", return_value=[30, 10]):  # Of ten calls.
            self.assertEqual(choices.attention_seconds(local, samples, EXACT), 4 * (0.75 / 32 + 0.25 / 64))
        with replaced_by(unsupported):
            self.assertEqual(choices.attention_seconds(local, samples, Compute(attention="pallas")), np.inf)


class CompilerOptionsTest(absltest.TestCase):
    def test_only_cpus_have_any(self):
        self.assertNotEmpty(choices.compiler_options(CPU))
        self.assertEmpty(choices.compiler_options(gpu()))

    def test_options_that_xla_does_not_know_are_done_without(self):
        known = choices.compiler_options(CPU)
        with mock.patch.dict(choices._CPU_COMPILER_OPTIONS, xla_cpu_withdrawn_option=True):
            self.assertEqual(choices.compiler_options(CPU), known)


if __name__ == "__main__":
    absltest.main()
