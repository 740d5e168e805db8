import collections
import contextlib
import functools
import io
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

from mlm.errors import UserError
from mlm.hub import torch_file
from mlm.hub.torch_file import read_torch_file
from tests.marks import needs_module

torch = needs_module("torch")

both_formats = parameterized.named_parameters(("zip", True), ("stream", False))
examples = hypothesis.settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
calls = []


def marker():
    calls.append("marker")


class Reduces:
    """Is pickled as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def saved(value, zipped, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped, **options)
    return buffer.getvalue()


@functools.cache
def state_dict():
    torch.manual_seed(0)
    state = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    table = torch.randn(6, 4)
    state.update(table=table, tied=table, turned=table.T, corner=table[2:, 1::2], empty=table[:0])
    state.update(expanded=torch.arange(4).expand(3, 4), parameter=torch.nn.Parameter(torch.randn(2)))
    for name in ("float64", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "bool"):
        state[name] = (table * 20).to(getattr(torch, name)).T
    return state


@functools.cache
def intact(zipped):
    return saved(state_dict(), zipped)


def rezipped(changes, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(intact(True))) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], old.read(name)))
    return buffer.getvalue()


class TorchFileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = Path(self.create_tempdir().full_path) / "pytorch_model.bin"

    def open(self, content):
        self.path.write_bytes(content)
        return {name: read() for name, read in read_torch_file(self.path).items()}

    def assert_refused(self, content, reason=""):
        with self.assertRaisesRegex(UserError, f"pytorch_model.bin .*{reason}"):
            self.open(content)

    def assert_is_the_state_dict(self, tensors):
        self.assertEqual(list(tensors), list(state_dict()))
        for name, expected in state_dict().items():
            array = tensors[name]
            self.assertEqual((f"torch.{array.dtype}", array.shape), (str(expected.dtype), expected.shape))
            self.assertEqual(array.tolist(), expected.tolist(), name)
            self.assertTrue(array.flags.c_contiguous)

    @contextlib.contextmanager
    def assert_allocates_under(self, limit):
        tracemalloc.start()
        try:
            yield
            self.assertLess(tracemalloc.get_traced_memory()[1], limit)
        finally:
            tracemalloc.stop()

    @parameterized.product(zipped=(True, False), protocol=(2, 4))
    def test_views_parameters_and_all_types_are_read_exactly(self, zipped, protocol):
        self.assert_is_the_state_dict(self.open(saved(state_dict(), zipped, pickle_protocol=protocol)))

    def test_python_2s_form_of_an_ordered_dict_is_read(self):
        pairs = [list(pair) for pair in state_dict().items()]
        self.assert_is_the_state_dict(self.open(saved(Reduces(collections.OrderedDict, pairs), False)))

    def test_a_file_saved_without_checksums_is_read(self):
        self.addCleanup(torch.serialization.set_crc32_options, True)
        torch.serialization.set_crc32_options(False)
        self.assert_is_the_state_dict(self.open(saved(state_dict(), True)))

    def test_reading_imports_no_pytorch(self):
        self.path.write_bytes(intact(True))
        script = (
            "import pathlib, sys; from mlm.hub.torch_file import read_torch_file;"
            "[f() for f in read_torch_file(pathlib.Path(sys.argv[1])).values()];"
            "sys.exit('torch' in sys.modules)"
        )
        subprocess.run([sys.executable, "-c", script, self.path], check=True, cwd=Path(__file__).parents[2])

    @both_formats
    def test_only_the_tensor_asked_for_is_held_in_memory(self, zipped):
        large = torch.arange(4_000_000, dtype=torch.float32)
        self.path.write_bytes(saved({"large": large, "tail": large[-2:]}, zipped))
        with self.assert_allocates_under(large.nbytes // 4):
            tensors = read_torch_file(self.path)
            self.assertIn("large", tensors)
            self.assertEqual(tensors["tail"]().tolist(), large[-2:].tolist())
        with self.assert_allocates_under(large.nbytes * 1.1):
            np.testing.assert_equal(tensors["large"]()[-1], 3_999_999)

    @parameterized.product(zipped=(True, False), protocol=(2, 4))
    def test_a_function_outside_the_allow_list_is_refused_uncalled(self, zipped, protocol):
        self.assert_refused(
            saved({"weight": Reduces(marker)}, zipped, pickle_protocol=protocol), "marker.*not run"
        )
        self.assertEmpty(calls)

    @both_formats
    @examples
    @hypothesis.given(data=st.data())
    def test_a_truncated_file_is_refused_on_opening(self, zipped, data):
        content = intact(zipped)
        self.assert_refused(content[: -data.draw(st.integers(1, len(content)))])

    @both_formats
    @examples
    @hypothesis.given(random=st.randoms(use_true_random=True), flips=st.integers(1, 3))
    def test_flipped_bytes_are_refused_or_read_in_bounded_memory(self, zipped, random, flips):
        content = bytearray(intact(zipped))
        for _ in range(flips):
            content[random.randrange(len(content))] ^= random.randrange(1, 256)
        with self.assert_allocates_under(2 * torch_file.MAX_PICKLE_BYTES):
            try:
                tensors = self.open(content)
            except UserError as error:
                self.assertIn(str(self.path), str(error))
                return
        if zipped:  # Checksums leave only damage that does not matter.
            self.assert_is_the_state_dict(tensors)

    @both_formats
    def test_a_file_cut_after_opening_is_refused_on_reading(self, zipped):
        self.path.write_bytes(intact(zipped))
        tensors = read_torch_file(self.path)
        self.path.write_bytes(intact(zipped)[:100])
        with self.assertRaisesRegex(UserError, "cut short"):
            tensors["table"]()

    @parameterized.named_parameters(
        ("offset", 1, (4,), (1,)),
        ("shape", 0, (5,), (1,)),
        ("stride", 0, (2, 2), (3, 1)),
        ("negative_stride", 0, (2,), (-1,)),
        ("negative_offset", -1, (2,), (1,)),
        ("huge_expansion", 0, (1 << 40,), (0,)),
    )
    def test_a_view_beyond_its_storage_is_refused(self, offset, shape, strides):
        rebuild, (storage, *_) = torch.zeros(4).__reduce_ex__(2)
        self.assertLen(
            self.open(saved({"view": Reduces(rebuild, storage, 0, (4,), (1,), False, {})}, True)), 1
        )
        self.assert_refused(
            saved({"view": Reduces(rebuild, storage, offset, shape, strides, False, {})}, True)
        )

    @parameterized.named_parameters(
        ("empty", lambda: b"", "is empty"),
        (
            "lfs_pointer",
            lambda: b"version https://git-lfs.github.com/spec/v1\nsize 440473133\n",
            "git lfs pull",
        ),
        ("web_page", lambda: b"<!DOCTYPE html>", "not written by torch.save"),
        ("plain_pickle", lambda: pickle.dumps({"weight": [1.0]}), "not written by torch.save"),
        ("other_zip", lambda: intact(True).replace(b"data.pkl", b"data.npy"), "not written by torch.save"),
        ("bare_tensor", lambda: saved(torch.zeros(2), True), "state_dict"),
        ("whole_model", lambda: saved(torch.nn.Linear(2, 2), True), "Linear"),
        (
            "training_state",
            lambda: saved({"model": state_dict(), "epoch": 1}, False),
            "'model'.*not a tensor",
        ),
        ("numbered_tensors", lambda: saved({0: torch.zeros(2)}, True), "state_dict"),
        ("compressed", lambda: rezipped({}, zipfile.ZIP_DEFLATED), "compressed"),
        ("big_endian", lambda: rezipped({"byteorder": b"big"}), "big-endian"),
        ("short_storage", lambda: rezipped({"data/0": b"1234"}), "damaged"),
        ("long_pickle", lambda: rezipped({"data.pkl": bytes(torch_file.MAX_PICKLE_BYTES + 1)}), "limit"),
    )
    def test_a_foreign_file_is_refused_with_the_reason(self, content, reason):
        self.assert_refused(content(), reason)

    def test_a_missing_file_is_named(self):
        with self.assertRaisesRegex(UserError, "cannot read .*pytorch_model.bin"):
            read_torch_file(self.path)


if __name__ == "__main__":
    absltest.main()
