"""Keeps the files that are meant for measuring out of those to train on."""

import dataclasses
import glob
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from mlm.console import log
from mlm.errors import UserError
from mlm.files import absolute, is_remote, user_path
from mlm.text.readers.sources import bare_name, split_list
from mlm.text.readers.tfds import Shard, is_tfds

File = TypeVar("File", bound=Path | Shard)

_HELD_OUT = re.compile(r"(val|valid|validation|dev|devtest|test[ab]?|testing)(set|data)?")
_TRAIN = re.compile(r"train(ing)?(set|data)?")
_FILLER = re.compile(r"v|of|set|data|split|(mis)?matched|raw|tokens|conll\w*")


def training_files(source: str, files: Sequence[File], valid: Sequence[File]) -> tuple[File, ...]:
    """The `files` of `source`, less those of `valid` and any dev or test split that was not named.

    If both sides are the very same files, the user has asked to measure on the training data.
    """
    if set(map(_identity, files)) == set(map(_identity, valid)):
        return tuple(files)
    splits = _unnamed_splits(source, [file for file in files if not isinstance(file, Shard)])
    if not (kept := without([file for file in files if file not in splits], valid)):
        raise UserError(
            f"all of data.train={source} is in data.valid, or is called a dev or test set; name the files to "
            "train on one by one, and other files in data.valid."
        )
    if left_out := list(dict.fromkeys(map(_label, sorted(set(files) - set(kept), key=_label)))):
        listed = ", ".join(left_out[:3]) + (", ..." if left_out[3:] else "")
        log.info(f"Not training on {listed}: held out by data.valid, or called a dev or test set.")
    return tuple(kept)


def without(files: Sequence[File], others: Sequence[File]) -> list[File]:
    """The `files`, less the files and the records that `others` has too."""
    theirs = set(map(_identity, others))
    kept = [file for file in files if _identity(file) not in theirs]
    for taken in (file for file in others if isinstance(file, Shard)):
        kept = [part for file in kept for part in _less(file, taken)]
    return kept


def is_held_out_name(name: str, *, beside_train: bool = False) -> bool:
    """Whether a file or directory is called a dev or test set. Beside a training set, any word may say so.

    >>> [is_held_out_name(name) for name in ("dev-v1.1.json", "wiki.valid.txt", "latest.txt", "test_ban.txt")]
    [True, True, False, False]
    """
    words = _words(name)
    telling = words if beside_train else words[-1:]
    return any(map(_HELD_OUT.fullmatch, telling)) and not any(map(_TRAIN.fullmatch, words))


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare_name(name))
    return [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if not _FILLER.fullmatch(word)]


def _unnamed_splits(source: str, files: list) -> set[Path]:
    splits: set[Path] = set()
    asked: set[Path] = set()
    for name in itertools.filterfalse(is_tfds, split_list(source)):
        root, pattern = _root_and_pattern(name)
        spelt = set(filter(_HELD_OUT.fullmatch, _words(pattern)))  # As in 'data/test-*.csv'.
        below = {f: f.parts[len(root) :] for f in files if f.parts[: len(root)] == root}
        with_train = {
            parts[:depth]
            for parts in below.values()
            for depth, part in enumerate(parts)
            if any(map(_TRAIN.fullmatch, _words(part)))
        }
        for file, parts in below.items():
            is_split = any(
                is_held_out_name(part, beside_train=parts[:depth] in with_train)
                and spelt.isdisjoint(_words(part))
                for depth, part in enumerate(parts)
            )
            (splits if is_split else asked).add(file)
    return splits - asked


def _root_and_pattern(name: str) -> tuple[tuple[str, ...], str]:
    """The parts of a typed path up to its first wildcard, and the rest."""
    path = absolute(user_path(name))
    if not is_remote(path) and path.exists():
        return path.parts, ""
    typed = user_path(name).parts
    pattern = list(itertools.dropwhile(lambda part: glob.escape(part) == part, typed))
    return path.parts[: len(path.parts) - len(pattern)], " ".join(pattern)


def _identity(file: Path | Shard) -> object:
    if isinstance(file, Shard):
        return _identity(file.path), file.start, file.stop
    if is_remote(file):
        return file
    status = file.stat()  # The same under every link to it.
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()


def _less(file: File, taken: Shard) -> list:
    """The records of `file` before and after those that are `taken`."""
    if not isinstance(file, Shard) or file.path.name != taken.path.name:
        return [file]
    if _identity(file.path) != _identity(taken.path):
        return [file]
    ranges = (file.start, min(file.stop, taken.start)), (max(file.start, taken.stop), file.stop)
    return [
        dataclasses.replace(file, start=start, stop=stop, before=file.before + start - file.start)
        for start, stop in ranges
        if start < stop
    ]


def _label(file: Path | Shard) -> str:
    return f"part of {file.source}" if isinstance(file, Shard) else file.name
