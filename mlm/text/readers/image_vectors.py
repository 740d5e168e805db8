"""The vectors that an image model gave, from a file of them or from a record's cell."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16, by which safetensors asks for it.
import numpy as np
import safetensors
import xxhash

from mlm import files
from mlm.errors import UserError, listed
from mlm.text.readers.cells import cell
from mlm.text.readers.records import Record

VECTOR_FORMATS = (".npy", ".safetensors")
OTHER_ARRAY_FORMATS = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".bin", ".h5", ".hdf5")
WIDEST = 65_536

_VALUES_AT_ONCE = 1 << 20
_HOW_TO_SAVE = "save one array of numbers, with a row for each record, by numpy.save or as .safetensors"


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ImageVector:
    """A row that stays where it is until NumPy asks for it, and then comes as float32 of length 1."""

    rows: Any  # An array, or whatever gives one when it is sliced.
    number: int
    width: int
    digest: int  # Equal for copies, whatever their file's type of number.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.rows[self.number : self.number + 1].astype(np.float64).ravel()
        return (values / np.linalg.norm(values)).astype(dtype or np.float32)


class VectorFile:
    """An array that is mapped into memory. Iterating checks its rows, a block at a time."""

    def __init__(self, path: Path, tensor: str = "") -> None:
        """`tensor` chooses among several in a safetensors file."""
        if files.is_remote(path):
            raise UserError(f"{path} is mapped into memory, so it must be on disk; copy it there.")
        if (ending := path.suffix.lower()) not in VECTOR_FORMATS:
            raise UserError(f"{path} is not a kind of file that vectors are read from; {_HOW_TO_SAVE}.")
        self.path = path
        with files.reading(path):
            self._rows, shape = _open_npy(path) if ending == ".npy" else _open_tensor(path, tensor)
        self.count, self.width = shape[0] if shape else 0, _width(shape[1:])
        if not self.width:
            raise UserError(
                f"{path} has the shape {list(shape)}, not [records, 2 to {WIDEST:,} values]; {_HOW_TO_SAVE}."
            )

    def __iter__(self) -> Iterator[ImageVector]:
        step = _VALUES_AT_ONCE // self.width
        for start in range(0, self.count, step):
            block = self._block(start, min(start + step, self.count))
            if fault := _first_fault(block):
                raise UserError(f"{self.path}, row {start + fault[0]:,} (counted from 0): {fault[1]}")
            for number, row in enumerate(block, start):
                yield ImageVector(self._rows, number, self.width, xxhash.xxh3_64_intdigest(row.data))

    def _block(self, start: int, stop: int) -> np.ndarray:
        try:
            block = self._rows[start:stop]
        except (TypeError, AttributeError) as error:  # NumPy has no name for some of safetensors' types.
            raise UserError(
                f"{self.path} holds a type of number that is not supported; use float32."
            ) from error
        if block.dtype.kind not in "fi" and block.dtype.name != "bfloat16":
            raise UserError(f"{self.path} holds {block.dtype.name}, not signed numbers; {_HOW_TO_SAVE}.")
        return _as_float32(block).reshape(-1, self.width)


def as_vector(value: Any) -> np.ndarray | None:
    """The numbers in a list, or in a cell that spells one as JSON or NumPy would; otherwise None.

    >>> as_vector("[1e-1 2.]").shape, as_vector([[1, 2, 3]]).shape, as_vector([1, "2"]), as_vector("12")
    ((2,), (3,), None, None)
    """
    try:
        if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
            value = [float(part) for part in value.strip()[1:-1].split("," if "," in value else None)]
        values = np.array(value if isinstance(value, list) else [])
    except ValueError:
        return None
    return _as_float32(values).ravel() if values.dtype.kind in "fi" and _width(values.shape) else None


def vector_in(record: Record, column: str) -> ImageVector:
    """A record's image vector in a column, checked."""
    if (values := as_vector(value := cell(record, column))) is None:
        raise UserError(
            f"{record.place}: {column!r} is {value!r:.40}, not a list of 2 to {WIDEST:,} numbers; mend it or "
            "remove the record."
        )
    if fault := _first_fault(values[None]):
        raise UserError(f"{record.place}: {fault[1]}")
    return ImageVector(values[None], 0, len(values), xxhash.xxh3_64_intdigest(values.data))


def _open_npy(path: Path) -> tuple[Any, tuple[int, ...]]:
    try:
        rows = np.asarray(np.lib.format.open_memmap(path, mode="r"))  # It never unpickles.
    except (ValueError, EOFError) as error:
        if "Python objects" in str(error):
            raise UserError(
                f"{path} holds Python objects, such as rows of unequal length, which are never unpickled; "
                f"{_HOW_TO_SAVE}."
            ) from error
        raise UserError(f"{path} is cut short or not an .npy file ({error}); {_HOW_TO_SAVE}.") from error
    return rows, rows.shape


def _open_tensor(path: Path, name: str) -> tuple[Any, tuple[int, ...]]:
    try:
        opened = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut short or damaged ({error}); get a fresh copy.") from error
    names = opened.keys()
    matrices = [each for each in names if len(opened.get_slice(each).get_shape()) > 1]
    if name not in names and (name or len(matrices) != 1):
        raise UserError(
            f"{path} holds {listed(names) or 'nothing'}; name the tensor that has a row for each record "
            "with --config.data.pair_column=NAME."
        )
    rows = opened.get_slice(name or matrices[0])
    return rows, tuple(rows.get_shape())


def _width(shape: tuple[int, ...]) -> int:
    """0 unless it is that of a vector. Axes of 1, which a model's pooling may leave, do not count."""
    sides = [side for side in shape if side != 1]
    return sides[0] if len(sides) == 1 and sides[0] <= WIDEST else 0


def _as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # It becomes infinite, and is refused as that.
        return np.ascontiguousarray(values, np.float32)


def _first_fault(rows: np.ndarray) -> tuple[int, str] | None:
    finite = np.isfinite(rows).all(axis=1)
    if (sound := finite & rows.any(axis=1)).all():
        return None
    first = int(sound.argmin())
    fault = "is all zeros, so it has no direction" if finite[first] else "has a value that is not finite"
    return first, f"the image vector {fault}; compute it again, or remove it and its caption."
