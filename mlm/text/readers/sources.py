"""Finding the files that a user's path, glob or list stands for, and their formats."""

import glob
import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from mlm.console import log
from mlm.errors import UserError
from mlm.files import is_remote, user_path
from mlm.text.readers.buckets import list_objects
from mlm.text.readers.streams import DECOMPRESSORS, reading, size_of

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
READABLE = "plain text, JSONL, CSV, TSV, Parquet or xlsx"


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
        if is_remote(name):
            files |= {path: path for path in _expand_url(name, also)}
            continue
        with reading(Path(name)):
            for path in _expand(os.path.expanduser(name), also):  # noqa: PTH111 (Path's raises on `~draft`)
                files.setdefault(path.resolve(), path.absolute())
    return tuple(files.values())


def _exists(name: str) -> bool:
    return os.path.lexists(os.path.expanduser(name))  # noqa: PTH111


def _extension(path: Path) -> str:
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in DECOMPRESSORS else name.suffix


def _expand(name: str, also: Container[str]) -> list[Path]:
    if os.path.isdir(name):  # noqa: PTH112
        return _readable(name, list(_walk(Path(name))), size_of, also, is_glob=False)
    if _exists(name):
        size = size_of(path := Path(name))
        if not path.is_file():
            raise UserError(f"{path} is not a regular file. Text is read more than once, so save it to one.")
        return [_named_file(path, size)]
    matches = [Path(match) for match in sorted(glob.glob(name, recursive=True))]  # noqa: PTH207
    if not matches:
        raise _nothing_at(name)
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    return _readable(name, files, size_of, also, is_glob=True)


def _expand_url(url: str, also: Container[str]) -> list[Path]:
    sizes = list_objects(url)
    if not sizes:
        raise _nothing_at(url)
    if (path := user_path(url)) in sizes:
        return [_named_file(path, sizes[path])]
    return _readable(url, list(sizes), sizes.__getitem__, also, is_glob=glob.escape(url) != url)


def _nothing_at(name: str) -> UserError:
    if "://" in name and not is_remote(name):
        return UserError(f"{name} cannot be read in place, as gs://, s3:// and az:// can; download it first.")
    return UserError(f"no file matches {name}." if glob.escape(name) != name else f"{name} does not exist.")


def _named_file(path: Path, size: int) -> Path:
    if _extension(path) in NOT_TEXT:
        raise UserError(f"{path} is not {READABLE}; unpack or convert it first.")
    if size == 0:
        raise UserError(f"{path} is empty.")
    return path


def _walk(directory: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if directory.resolve() in above:  # A link that leads back up.
        return
    for path in sorted(directory.iterdir()):
        if not path.name.startswith("."):
            yield from _walk(path, (*above, directory.resolve())) if path.is_dir() else [path]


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
            examples = ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")
            log.warning(f"{name}: skipped files {reason} ({len(paths):,}): {examples}")
    if not kept:
        raise UserError(
            f"{name} holds no text in files that end in {', '.join(x for x in FORMATS if x in known)}. "
            "To read other files, name them with a glob such as '**/*.md' or '*.xlsx'."
        )
    return kept
