"""The weight files of a Hugging Face directory, read one tensor at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16, by which safetensors asks for it.
import numpy as np
import safetensors

from mlm import files
from mlm.errors import UserError
from mlm.hub.torch_file import read_torch_file

SAFETENSORS, TORCH_FILE = "model.safetensors", "pytorch_model.bin"
WEIGHT_FILES = (SAFETENSORS, f"{SAFETENSORS}.index.json", TORCH_FILE, f"{TORCH_FILE}.index.json")
"""In order of preference."""

Tensors = dict[str, Callable[[], np.ndarray]]
"""By name, a function that reads the tensor."""


def find_weights(directory: Path) -> Path | None:
    """The preferred weight file or index in `directory`, if it has any."""
    return next((directory / name for name in WEIGHT_FILES if (directory / name).is_file()), None)


def shards_of(file: Path) -> list[Path]:
    """The files that an index lists. Any other file is its own only shard."""
    if file.suffix != ".json":
        return [file]
    match files.read_json(file):
        case {"weight_map": dict(shards)} if shards and all(
            isinstance(name, str) for name in shards.values()
        ):
            names = sorted(set(shards.values()))
        case _:
            raise UserError(f"{file} has no weight_map from tensors to files.")
    for name in names:
        # Judged by name, since every file in the hub's cache is a link that leads out of its directory.
        if name != PurePosixPath(name).name or name in ("", "..") or "\\" in name or "\0" in name:
            raise UserError(f"{file} lists the shard {name!r}, which is not a file beside it.")
    return [file.with_name(name) for name in names]


def open_tensors(directory: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors of a directory, none of them read yet, and the metadata of their files."""
    if (file := find_weights(directory)) is None:
        raise UserError(f"{directory} holds no weights; it needs model.safetensors or pytorch_model.bin.")
    tensors: Tensors = {}
    metadata: dict[str, str] = {}
    for shard in shards_of(file):
        if not shard.is_file():
            raise UserError(f"{shard} is missing, although {file.name} lists it.")
        if shard.suffix == ".safetensors":
            with _opened(shard) as opened:
                names = opened.keys()
                metadata |= opened.metadata() or {}
            tensors |= {name: functools.partial(_read, shard, name) for name in names}
        else:
            tensors |= read_torch_file(shard)
    return tensors, metadata


def _read(file: Path, name: str) -> np.ndarray:
    # Opened anew each time: the pages of a file that stays mapped would add its whole size to our memory.
    with _opened(file) as opened:
        try:
            return opened.get_tensor(name)
        except (TypeError, AttributeError) as error:
            kind = opened.get_slice(name).get_dtype()
            raise UserError(f"{file} holds {name} as {kind}, which is not supported.") from error


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[safetensors.safe_open]:
    try:
        with files.reading(file), safetensors.safe_open(file, framework="numpy") as opened:
            yield opened
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is cut short or damaged ({error}). Copy or download it again.") from error
