"""Finding the files that a user's path, URL, glob or list stands for, and their formats."""

import contextlib
import glob
import itertools
import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from mlm.console import log
from mlm.errors import UserError, listed
from mlm.files import absolute, is_remote, user_path
from mlm.text.readers.streams import DECOMPRESSORS, reading

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
NOT_TEXT = {".7z", ".arrow", ".doc", ".docx", ".epub", ".pdf", ".rar", ".tar", ".tgz", ".xls", ".zip"}

# Google's checksum follows the content alone. Amazon's and Azure's tags at least change when it does.
_CHECKSUMS = ("crc32c", "ETag", "etag")


def format_of(path: Path) -> str:
    """The format that a file's name promises; plain text unless it says otherwise.

    >>> format_of(Path("c4.00.JSON.gz")), format_of(Path("wiki_00"))
    ('jsonl', 'text')
    """
    return FORMATS.get(_extension(path), "text")


def bare_name(name: str) -> str:
    """Without the extensions of its format and compression.

    >>> bare_name("wiki.de.jsonl.gz")
    'wiki.de'
    """
    while (suffix := Path(name).suffix).lower() in FORMATS.keys() | DECOMPRESSORS.keys():
        name = name.removesuffix(suffix)
    return name


def split_list(source: str) -> list[str]:
    """The names in a comma-separated list. The name of a file on disk is no list, whatever it holds."""
    names = [source] if _exists(source) else [name.strip() for name in source.split(",") if name.strip()]
    if not names:
        raise UserError("no text was named; give data.train or data.valid a file, a directory or a glob.")
    return names


def find_files(source: str, also: Container[str] = ()) -> tuple[Path, ...]:
    """The files of a path, URL, directory, glob or comma-separated list: each once, in a fixed order.

    Files that end in one of `also` are kept beside those of text.
    """
    files: dict[Path, Path] = {}
    for name in split_list(source):
        with reading(user_path(name)):
            for path in _expand(name, also):
                files.setdefault(path if is_remote(path) else path.resolve(), absolute(path))
    return tuple(files.values())


def _exists(name: str) -> bool:
    return os.path.lexists(os.path.expanduser(name))  # noqa: PTH111


def _extension(path: Path) -> str:
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in DECOMPRESSORS else name.suffix


def _expand(name: str, also: Container[str]) -> list[Path]:
    path, is_glob = user_path(name), glob.escape(name) != name and not _exists(name)
    size: Callable[[Path], int] = size_of
    if is_remote(name):
        sizes = _list_objects(name)
        matches, size = list(sizes), sizes.__getitem__
    elif is_glob:
        matches = list(map(Path, sorted(glob.glob(os.path.expanduser(name), recursive=True))))  # noqa: PTH111, PTH207
    else:
        matches = [path] if _exists(name) else []
    if not matches and "://" in name and not is_remote(name):
        raise UserError(f"{name} cannot be read in place, as gs://, s3:// and az:// can; download it first.")
    if not matches:
        raise UserError(f"no file matches {name}." if is_glob else f"{name} does not exist.")
    files = matches if is_remote(name) else [file for match in matches for file in _walk(match)]
    if files != [path]:
        return _readable(name, files, size, also, is_glob=is_glob)
    is_empty = size(path) == 0
    if not (is_remote(name) or path.is_file()):
        raise UserError(f"{path} is not a regular file. Text is read more than once, so save it to one.")
    if _extension(path) in NOT_TEXT:
        raise UserError(f"{path} is not text, JSONL, CSV, TSV, Parquet or xlsx; unpack or convert it first.")
    if is_empty:
        raise UserError(f"{path} is empty.")
    return files


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:  # A link may lead back up.
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, (*above, path.resolve()))


def _readable(
    name: str, files: list[Path], size: Callable[[Path], int], also: Container[str], *, is_glob: bool
) -> list[Path]:
    # Workbooks often lie beside the text that was exported from them, so they must be asked for.
    unasked = set() if is_glob and ".xls" in Path(name).name.lower() else {".xlsx"}
    known = FORMATS.keys() - unasked
    # A pattern such as `wiki_*` or `*.md` asks for those very files, while `corpus/*` is a directory.
    unknown_is_text = is_glob and not any(_extension(file) in known for file in files)
    kept: list[Path] = []
    skipped: dict[str, list[Path]] = {"of other types": [], "with nothing in them": []}
    for file in files:
        extension = _extension(file)
        is_lock = extension == ".xlsx" and file.name.startswith("~$")  # Excel's, while a workbook is open.
        is_known = extension in known or extension in also
        if is_lock or (not is_known and (extension in NOT_TEXT | unasked or not unknown_is_text)):
            skipped["of other types"].append(file)
        else:
            (kept if size(file) else skipped["with nothing in them"]).append(file)
    for reason, paths in skipped.items():
        if paths:
            examples = listed((path.name for path in paths), 3)
            log.warning(f"{name}: skipped files {reason} ({len(paths):,}): {examples}")
    if not kept:
        raise UserError(
            f"{name} holds no text in files that end in {', '.join(x for x in FORMATS if x in known)}. "
            "To read other files, name them with a glob such as '**/*.md' or '*.xlsx'."
        )
    return kept


def size_of(path: Path) -> int:
    """The bytes of a file, on disk or in a bucket."""
    with reading(path):
        return _file_system(path).info(str(path))["size"] if is_remote(path) else path.stat().st_size


def object_stamp(path: Path) -> list[Any]:
    """Facts that change when the object's content does. `epath` has no checksums, and no dates on S3."""
    with reading(path):
        facts = _file_system(path).info(str(path))
    checksum = next((facts[key] for key in _CHECKSUMS if facts.get(key)), None)
    return [facts["size"], checksum or [str(path), str(facts.get("mtime"))]]


def _list_objects(url: str) -> dict[Path, int]:
    """The sizes of the objects below a directory or the matches of a glob, in order, less hidden ones.

    `epath` would refuse `**`, and make a request for each object.
    """
    scheme, _, place = url.removesuffix("/**").partition("://")
    fixed = list(itertools.takewhile(lambda name: glob.escape(name) == name, place.rstrip("/").split("/")))
    root = user_path(f"{scheme}://{'/'.join(fixed)}")
    found: dict[str, int] = {}
    with reading(root):
        system = _file_system(root)
        for match, facts in sorted(system.glob(f"{scheme}://{place}", detail=True).items()):
            below = {match: facts} if facts["type"] == "file" else system.find(match, detail=True)
            found |= {name: below[name]["size"] for name in sorted(below, key=lambda name: name.split("/"))}
        if not found:
            with contextlib.suppress(FileNotFoundError):
                system.info(str(root))  # Raises if access was refused, which `glob` does not.
    return {
        user_path(f"{scheme}://{name}"): size
        for name, size in found.items()
        # Some tools mark a directory with an object whose name ends in a slash.
        if not any(part[:1] in ("", ".") for part in name.split("/")[len(fixed) :])
    }


def _file_system(path: Path) -> Any:
    from etils.epath import backend

    return backend.fsspec_backend.fs(path)
