"""The JSON files in which a comparison or a suite keeps its results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlm import files
from mlm.errors import UserError

FORMAT_VERSION = 1


def read(file: Path, **kinds: type) -> dict[str, Any]:
    """Reads a file whose keys must have values of these `kinds`; empty if there is no such file."""
    if not file.exists():
        return {}
    match saved := files.read_json(file):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UserError(f"{file} was written by a later release; upgrade mlm.")
        case dict() if all(isinstance(saved.get(key), kind) for key, kind in kinds.items()):
            return saved
    raise UserError(f"{file} is damaged; remove it, and it will be made again.")


def write(file: Path, content: dict[str, Any]) -> None:
    """Writes a file whole, with the format's version."""
    files.write_json(file, {"format_version": FORMAT_VERSION} | content)


def check_unchanged(place: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuses to mix the results in `place` with those of other settings. A release may add settings."""
    if changed := [key for key, value in now.items() if before.get(key, value) != value]:
        raise UserError(
            f"{place} is from a run that differs in {', '.join(changed)}; go back to those, or choose "
            "another --workdir."
        )
