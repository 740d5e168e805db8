import os
import sys
from pathlib import Path
from unittest import mock

import jax
import jaxlib
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.runtime.plugins import check_accelerator
from tests import toy_run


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
