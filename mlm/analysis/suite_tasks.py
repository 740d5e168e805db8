"""The tasks in a folder that is laid out like GLUE, and the metrics that each is judged by."""

import dataclasses
import re
from collections.abc import Container, Sequence
from pathlib import Path

from mlm import files
from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.text.readers.sources import format_of

# Wang et al. 2018, table 1. Its other tasks go by accuracy.
GLUE_METRICS = {"cola": ("matthews",), "mrpc": ("f1", "accuracy"), "qqp": ("f1", "accuracy")}

_SPLITS = {"train": "train", "dev": "(dev|val|valid|validation)([-_]matched)?"}
_SHARD = r"-\d+-of-\d+(-\w+)?"


@dataclasses.dataclass(frozen=True)
class Task:
    """A task's name and its files."""

    name: str
    train: str
    dev: str

    def judged_by(self, measured: Container[str]) -> tuple[str, ...]:
        """GLUE's metrics for its own tasks; for others, accuracy or else both correlations."""
        if "accuracy" not in measured:
            return ("pearson", "spearman")
        return GLUE_METRICS.get(_key(self.name), ("accuracy",))


def find_tasks(folder: Path, names: Sequence[str] = ()) -> list[Task]:
    """The named sub-folders, or else each that holds a table to train on and one to be measured on."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {folder}; --data takes one with a sub-folder for each task.")
    with files.reading(folder):
        inside = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    if names:
        return [_task_in(path) for path in dict.fromkeys(_named(name, inside, folder) for name in names)]
    tasks = []
    for path in inside:
        try:
            tasks.append(_task_in(path))
        except UserError as error:
            log.info(f"Passed over: {error}")
    if not tasks:
        raise UserError(f"{folder} has no sub-folder with train and dev files, such as sst2/train.tsv.")
    return tasks


def _key(name: str) -> str:
    """
    >>> _key("STS-B") == _key("stsb")
    True
    """
    return re.sub(r"[-_ ]", "", name.casefold())


def _named(name: str, inside: Sequence[Path], folder: Path) -> Path:
    alike = [path for path in inside if _key(path.name) == _key(name)]
    if not alike:
        hint = suggest(name, [path.name for path in inside]) if inside else "it has no sub-folders."
        raise UserError(f"{folder} has no task {name}; {hint}")
    return next((path for path in alike if path.name == name), alike[0])


def _task_in(folder: Path) -> Task:
    with files.reading(folder):
        tables = sorted(
            path for path in folder.iterdir() if format_of(path) != "text" and path.name[0] not in ".~"
        )
    return Task(folder.name, *(_split_in(folder, tables, split) for split in _SPLITS))


def _split_in(folder: Path, tables: Sequence[Path], split: str) -> str:
    """A name such as `train.tsv` goes before one such as `sts-train.csv`. Shards are read together."""
    for beginning in ("", r".+[-_.]"):
        pattern = re.compile(rf"{beginning}{_SPLITS[split]}({_SHARD})?(\.\w+){{1,2}}", re.IGNORECASE)
        found = [path for path in tables if pattern.fullmatch(path.name)]
        # A workbook may be what the table beside it was exported from.
        found = [path for path in found if format_of(path) != "xlsx"] or found
        if len({re.sub(_SHARD, "", path.name) for path in found}) > 1:
            raise UserError(f"{folder} has several {split} files: {', '.join(path.name for path in found)}.")
        if found:
            return ",".join(map(str, found))
    raise UserError(f"{folder} has no {split} file in TSV, CSV, JSONL or Parquet.")
