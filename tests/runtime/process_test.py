import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
from absl.testing import absltest

from mlm.runtime import process

PAGE_FAULTS_OF_A_LATER_STEP = """
import resource, jax, numpy as np
from mlm.runtime import process

process.keep_freed_memory()
square = jax.jit(lambda x: jax.lax.optimization_barrier(x[:, None] * x)[5, 7])
for _ in range(4):  # Until the heap has grown to its size.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    square(np.ones(5_000, np.float32)).block_until_ready()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


class KeepFreedMemoryTest(absltest.TestCase):
    @absltest.skipUnless(platform.libc_ver()[0] == "glibc", "The settings are glibc's.")
    def test_a_steps_scratch_memory_is_not_faulted_in_again(self):
        command = [sys.executable, "-c", PAGE_FAULTS_OF_A_LATER_STEP]
        faults = subprocess.check_output(command, cwd=Path(process.__file__).parents[2])
        self.assertLess(int(faults), 16)  # Fresh memory takes 48 even in huge pages.

    def test_other_c_libraries_are_left_alone(self):
        with mock.patch("platform.libc_ver", return_value=("", "")), mock.patch("ctypes.CDLL") as library:
            process.keep_freed_memory()
        library.assert_not_called()


class CacheCompilationsTest(absltest.TestCase):
    def updates(self, cache, users_choice=None):
        with (
            mock.patch.dict(os.environ, MLM_CACHE=os.fspath(cache)),
            mock.patch.object(jax, "config") as config,
        ):
            config.values = {"jax_compilation_cache_dir": users_choice}
            process.cache_compilations()
        return dict(call.args for call in config.update.call_args_list)

    def test_programs_are_kept_in_our_cache_apart_for_each_python(self):
        cache = Path(self.create_tempdir())
        expected = cache / "compiled" / f"cpython-3{sys.version_info.minor}"
        self.assertEqual(self.updates(cache)["jax_compilation_cache_dir"], str(expected))

    def test_a_cut_program_is_removed_so_that_jax_writes_it_again(self):
        jax.jit(lambda x: x * 3 + 1)(2.0)
        whole = next(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit__lambda*-cache")).read_bytes()
        cache = self.create_tempdir()
        directory = Path(self.updates(cache)["jax_compilation_cache_dir"])
        for name, content in {"whole": whole, "cut": whole[:-9], "empty": b""}.items():
            (directory / f"{name}-cache").write_bytes(content)
        self.updates(cache)
        self.assertEqual([path.name for path in directory.glob("*-cache")], ["whole-cache"])

    def test_a_read_only_cache_is_read_and_not_written(self):
        with mock.patch("os.access", return_value=False):
            updates = self.updates(self.create_tempdir())
        self.assertIn("jax_compilation_cache_dir", updates)
        self.assertEqual(updates["jax_persistent_cache_min_compile_time_secs"], float("inf"))

    def test_the_users_own_place_is_kept(self):
        self.assertEmpty(self.updates(self.create_tempdir(), users_choice="elsewhere"))

    def test_a_cache_that_cannot_be_made_is_done_without(self):
        self.assertEmpty(self.updates(self.create_tempfile()))


if __name__ == "__main__":
    absltest.main()
