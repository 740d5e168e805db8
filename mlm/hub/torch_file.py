"""Reads `pytorch_model.bin` without PyTorch, and without running anything that the file names.

`torch.save` writes a pickle that describes tensors as views of storages, and the storages' bytes: as entries
of a zip archive since PyTorch 1.6, one after another before. The pickle is interpreted here, because even a
restricted `pickle.Unpickler` lets a few damaged bytes ask for gigabytes.
"""

import contextlib
import dataclasses
import functools
import io
import math
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from mlm.errors import UserError
from mlm.files import reading

MAX_PICKLE_BYTES = 2 << 20  # Describes some ten thousand tensors.
MAX_AXES = 16
STREAM_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
CHUNK_BYTES = 1 << 20


class _Refusal(Exception):
    """Says what is wrong, as the rest of a sentence that begins with the file's name."""


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype
    size: int  # In elements, as are a tensor's offset and strides.


@dataclasses.dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements of the storage lie from its first to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1


@dataclasses.dataclass(frozen=True)
class _Extent:
    """Where a storage's bytes are in the file."""

    start: int
    size: int
    checksum: int = 0  # The stream format has none, and `torch.save` can be told to leave it at 0.


def read_torch_file(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """For each tensor of a state dict saved by `torch.save`, a function that reads it from the file.

    Raises `UserError` for any other file: at once if its structure is at fault, and on reading a tensor that
    fails its checksum. Only the zip format has checksums.
    """
    with _opened(path) as file:
        head, file_size = file.read(64), file.seek(0, io.SEEK_END)
        if head.startswith(b"PK\x03\x04"):
            state, extents = _index_zip(file)
        elif STREAM_MAGIC in head:
            state, extents = _index_stream(file)
        elif head.startswith(b"version https://git-lfs"):
            raise _Refusal("is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        else:
            raise _Refusal("was not written by torch.save" if head else "is empty; download it again")
        if not isinstance(state, dict):
            raise _Refusal("holds no named tensors; save the model's state_dict()")
        for name, tensor in state.items():
            if not isinstance(tensor, _Tensor):
                raise _Refusal(f"holds {name[:80]!r}, which is not a tensor; save the model's state_dict()")
            extent, item = extents[tensor.storage.key], tensor.storage.dtype.itemsize
            _require(tensor.storage.size * item == extent.size <= file_size - extent.start)
            # A stride of 0 would let a few bytes stand for any number of elements.
            _require(math.prod(tensor.shape) * item <= file_size)
    read = functools.partial(_read, path.absolute(), set())
    return {name: functools.partial(read, each, extents[each.storage.key]) for name, each in state.items()}


def _read(path: Path, verified: set[_Extent], tensor: _Tensor, extent: _Extent) -> np.ndarray:
    dtype = tensor.storage.dtype
    with _opened(path) as file:
        if extent not in verified:
            _verify(file, extent)
            verified.add(extent)
        raw = np.empty(tensor.span * dtype.itemsize, np.uint8)
        file.seek(extent.start + tensor.offset * dtype.itemsize)
        _require(file.readinto(raw.data) == raw.size)
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        return np.asarray(np.ndarray(tensor.shape, dtype, raw, strides=strides), order="C")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    """Opens `path`, and turns whatever its contents make go wrong into a message that names it."""
    with reading(path), path.open("rb") as file:
        try:
            yield file
        except _Refusal as refusal:
            raise UserError(f"{path} {refusal}.") from None
        except MemoryError:
            raise
        except Exception as error:  # On damage, `zipfile` and `pickletools` raise nearly any type.
            raise UserError(f"{path} is damaged or cut short; download it again.") from error


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the file contradicts itself")


def _verify(file: BinaryIO, extent: _Extent) -> None:
    if extent.checksum:
        file.seek(extent.start)
        checksum = 0
        for done in range(0, extent.size, CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(CHUNK_BYTES, extent.size - done)), checksum)
        _require(checksum == extent.checksum)


def _index_zip(file: BinaryIO) -> tuple[Any, dict[str, _Extent]]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise _Refusal("is a zip archive that was not written by torch.save")

    def locate(name: str) -> _Extent:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise _Refusal("has been compressed; use the file as torch.save wrote it")
        file.seek(entry.header_offset)
        signature, name_size, padding = struct.unpack("<4s22xHH", file.read(30))
        _require(signature == b"PK\x03\x04")
        return _Extent(file.tell() + name_size + padding, entry.file_size, entry.CRC)

    def read(name: str) -> bytes:
        extent = locate(name)
        if extent.size > MAX_PICKLE_BYTES:
            raise _Refusal(f"has a {name} of {extent.size:,} bytes; the limit is {MAX_PICKLE_BYTES:,}")
        _verify(file, extent)
        file.seek(extent.start)
        return file.read(extent.size)

    if "byteorder" in entries and read("byteorder") != b"little":
        raise _Refusal("was saved on a big-endian machine; convert it to safetensors there")
    state, storages = _unpickle(io.BytesIO(read("data.pkl")))
    return state, {key: locate(f"data/{key}") for key in storages}


def _index_stream(file: BinaryIO) -> tuple[Any, dict[str, _Extent]]:
    file.seek(0)
    pickles = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    for _ in ("magic number", "format version", "sizes of C types"):
        _unpickle(pickles)
    state, storages = _unpickle(pickles)
    keys, _ = _unpickle(pickles)
    extents, position = {}, pickles.tell()
    for key in keys:
        storage = storages[key]
        file.seek(position)
        _require(int.from_bytes(file.read(8), "little") == storage.size)
        extents[key] = _Extent(position + 8, storage.size * storage.dtype.itemsize)
        position += 8 + extents[key].size
    return state, extents


def _are_counts(*numbers: Any) -> bool:
    return all(isinstance(number, int) and 0 <= number < 1 << 62 for number in numbers)


def _storage(kind: Any, dtype: Any, key: Any, _device: Any, size: Any, view: Any = None) -> _Storage:
    _require(kind == "storage" and isinstance(dtype, np.dtype) and isinstance(key, str))
    _require(_are_counts(size) and view is None)
    return _Storage(key, dtype, size)


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, _trains: Any = None, _hooks: Any = None
) -> _Tensor:
    _require(len(shape) == len(strides) <= MAX_AXES and _are_counts(offset, *shape, *strides))
    tensor = _Tensor(storage, offset, tuple(shape), tuple(strides))
    _require(isinstance(storage, _Storage) and (not tensor.span or offset + tensor.span <= storage.size))
    return tensor


def _parameter(tensor: Any, _trains: Any, _hooks: Any, _attributes: Any = None) -> Any:
    return tensor


def _ordered_dict(pairs: Any = None) -> dict[str, Any]:
    """Python 2 passes the items as a list. It is emptied, so that a file cannot have it copied many times."""
    mapping: dict[str, Any] = {}
    if pairs is not None:
        _set_items(mapping, [part for key, value in pairs for part in (key, value)])
        pairs.clear()
    return mapping


def _set_items(mapping: Any, keys_and_values: list[Any]) -> None:
    keys, values = keys_and_values[::2], keys_and_values[1::2]
    if not all(isinstance(key, str) for key in keys):  # Hashing nested tuples can take for ever.
        raise _Refusal("holds more than named tensors; save the model's state_dict()")
    mapping.update(zip(keys, values, strict=True))


ALLOWED: dict[str, Callable[..., Any] | np.dtype] = {
    "collections.OrderedDict": _ordered_dict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.DoubleStorage": np.dtype(np.float64),
    "torch.FloatStorage": np.dtype(np.float32),
    "torch.HalfStorage": np.dtype(np.float16),
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.LongStorage": np.dtype(np.int64),
    "torch.IntStorage": np.dtype(np.int32),
    "torch.ShortStorage": np.dtype(np.int16),
    "torch.CharStorage": np.dtype(np.int8),
    "torch.ByteStorage": np.dtype(np.uint8),
    "torch.BoolStorage": np.dtype(np.bool_),
}
"""What stands in for each name that a pickle may use. Nothing is ever imported."""


def _allowed(module: Any, name: Any) -> Any:
    dotted = ".".join((module, name))
    if dotted not in ALLOWED:
        raise _Refusal(
            f"asks for {dotted[:80]!r}, which is not on the list of what a plain state dict needs, so it was "
            "not run; if you trust the file, convert it to safetensors with PyTorch"
        )
    return ALLOWED[dotted]


def _unpickle(stream: BinaryIO) -> tuple[Any, dict[str, _Storage]]:
    """Runs one pickle's instructions, of the few kinds that a state dict needs. Also returns its storages."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    storages: dict[str, _Storage] = {}

    def pop(count: int | None = None) -> list[Any]:
        """Takes `count` items off the stack, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        _require(start >= 0)
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(stream):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BININT" | "BININT1" | "BININT2" | "INT" | "LONG1" | "BINFLOAT" | "NONE":
                stack.append(argument)
            case "BINUNICODE" | "SHORT_BINUNICODE" | "BINSTRING" | "SHORT_BINSTRING":
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(pop()))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(len(opcode.stack_before))))
            case "APPEND" | "APPENDS":
                items = pop(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if name == "SETITEM" else None)
                _set_items(stack[-1], items)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_allowed(*(argument.split(" ") if name == "GLOBAL" else pop(2))))
            case "REDUCE":
                function, arguments = pop(2)
                stack.append(function(*arguments))
            case "BUILD":
                pop(1)  # A state dict's `_metadata`.
            case "BINPERSID":
                storage = _storage(*stack.pop())
                stack.append(storages.setdefault(storage.key, storage))
            case _:
                raise _Refusal(
                    f"is damaged or holds more than tensors: its pickle has the instruction {name}"
                )
    (result,) = stack
    return result, storages
