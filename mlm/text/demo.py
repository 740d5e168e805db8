"""A corpus of real English that needs no download: the documentation of Python and its libraries."""

import ast
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import xxhash

from mlm.console import Progress, log
from mlm.errors import UserError
from mlm.files import atomically, cache_root, read_json, remove, write_json
from mlm.text.cache import cached
from mlm.text.digests import digest_of, file_digest
from mlm.text.prose import paragraphs

# Packages that come with mlm, each with the distribution whose version dates it.
PACKAGES = {
    "absl": "absl-py",
    "flax": "flax",
    "fsspec": "fsspec",
    "grain": "grain",
    "huggingface_hub": "huggingface_hub",
    "jax": "jax",
    "numpy": "numpy",
    "optax": "optax",
    "orbax": "orbax-checkpoint",
    "pyarrow": "pyarrow",
    "rich": "rich",
    "scipy": "scipy",
}
HELD_OUT_SHARE = 0.03

_RECIPE_VERSION = 1
_NAMES, _DIGESTS = ("train.txt", "valid.txt"), "digests.json"
_LEFT_OUT = {"test", "tests", "testing", "idle_test", "site-packages", "dist-packages", "__pycache__"}
# Parsing whole modules takes several times longer than finding their docstrings by their quotes.
# Python 3.11.2, which Debian 12 has, misreads a lookahead inside a possessive repeat.
_TRIPLE_QUOTED = re.compile(r'"""([^"]*(?:"(?!"")[^"]*)*)"""')


def demo_corpus() -> tuple[Path, Path]:
    """The training and the held-out file, in which blank lines separate documents. No module is imported."""
    roots, versions = _installed()
    directory = cache_root() / "demo" / digest_of([_RECIPE_VERSION, versions])

    def check() -> None:
        if read_json(directory / _DIGESTS) != [file_digest(directory / name) for name in _NAMES]:
            raise UserError(f"{directory} has changed.")

    def build() -> None:
        log.info("Gathering English from the documentation of Python and its libraries.")
        with atomically(directory) as draft:
            draft.mkdir()
            _write(_documents(roots), *(draft / name for name in _NAMES))
            write_json(draft / _DIGESTS, [file_digest(draft / name) for name in _NAMES])
            remove(directory)

    cached(directory, check, build)
    return directory / _NAMES[0], directory / _NAMES[1]


def _installed() -> tuple[list[Path], list[str]]:
    roots, versions = [Path(sysconfig.get_path("stdlib"))], [sys.version]
    for package, distribution in PACKAGES.items():
        spec = importlib.util.find_spec(package)
        if spec and spec.submodule_search_locations:
            roots += map(Path, spec.submodule_search_locations)
            versions += [
                f"{package} {found.version}" for found in importlib.metadata.distributions(name=distribution)
            ]
    return roots, versions


def _write(documents: Iterator[str], train_path: Path, valid_path: Path) -> None:
    with train_path.open("w", encoding="utf-8") as train, valid_path.open("w", encoding="utf-8") as valid:
        for document in documents:
            is_held_out = xxhash.xxh3_64_intdigest(document.encode()) < HELD_OUT_SHARE * 2**64
            (valid if is_held_out else train).write(document + "\n\n")
        if not (train.tell() and valid.tell()):
            raise UserError("this Python has no documentation to learn from; set --config.data.train=FILE.")


def _documents(roots: list[Path]) -> Iterator[str]:
    """One document per docstring, less any paragraph seen before, whatever its case and punctuation."""
    modules = [module for root in roots for module in _modules(root)]
    seen: set[str] = set()
    with Progress("Gathering", len(modules), unit="files") as progress:
        for index, module in enumerate(modules):
            for docstring in _docstrings(module):
                fresh = []
                for paragraph in paragraphs(docstring):
                    if (letters := re.sub("[^a-z]+", "", paragraph.lower())) not in seen:
                        seen.add(letters)
                        fresh.append(paragraph)
                if fresh:
                    yield "\n".join(fresh)
            progress.update(index + 1)


def _modules(root: Path) -> Iterator[Path]:
    for directory, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("test_") and not name.endswith("_test.py"):
                yield Path(directory, name)


def _docstrings(module: Path) -> list[str]:
    try:
        source = module.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return []
    with warnings.catch_warnings(action="ignore"):  # Old modules hold invalid escapes.
        if module.parts[-2:] == ("pydoc_data", "topics.py"):
            nodes = ast.walk(ast.parse(source))
            return [
                node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
            ]
        return [_value(literal) for literal in _TRIPLE_QUOTED.finditer(source)]


def _value(literal: re.Match[str]) -> str:
    is_raw = literal.string.endswith(("r", "R"), 0, literal.start())
    try:
        return literal[1] if is_raw or "\\" not in literal[1] else ast.literal_eval(literal[0])
    except (SyntaxError, ValueError):
        return ""
