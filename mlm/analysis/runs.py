"""Work directories as they stand, finished or not."""

import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlm import files
from mlm.config import default_config, flatten
from mlm.errors import UserError
from mlm.workdir.directory import Workdir, shortfall

MAX_RUNS = 100
_DEEPEST = 3  # As in runs/compare/NAME/seed-0.

Line = dict[str, float]


class Run:
    """The settings and the logged metrics of one work directory."""

    def __init__(self, path: Path, name: str = "") -> None:
        self.name, self.workdir = name or path.name, Workdir(path)
        self.record = self.workdir.record()
        # A setting that came with a later release is not in the record.
        self.settings: dict[str, Any] = flatten(default_config()) | flatten(self.record.config)

    @property
    def group(self) -> str:
        """Its name without the seed, which it shares with its repeats."""
        return re.sub(r"/seed-\d+$", "", self.name)

    @property
    def learns_layers_alone(self) -> bool:
        """Whether it is a student that reads plain text and predicts nothing, as TinyBERT does at first."""
        predicts = self.settings["distil.soft"] or self.settings["distil.hard"]
        return bool(self.settings["teacher"]) and self.record.unit == "rows" and not predicts

    @property
    def names_code(self) -> bool:
        """Whether loading its model would import a user's block or task."""
        return self.record.architecture.has_custom_block or any(h.task for h in self.record.heads.values())

    @functools.cached_property
    def lines(self) -> list[Line]:
        """Those of `metrics.jsonl`, each with the `tokens`, `flops` and `minutes` of all steps so far."""
        lines, totals = [], dict.fromkeys(("tokens", "flops", "minutes"), 0.0)
        for written in self.workdir.metrics_until(self.record.steps):
            line = {name: x for name, x in written.items() if isinstance(x, int | float) and math.isfinite(x)}
            seconds = line.get("seconds", 0)
            totals["tokens"] += line.get("tokens_per_s", 0) * seconds
            totals["flops"] += line.get("flops_per_s", 0) * seconds
            totals["minutes"] += seconds / 60
            lines.append(line | totals)
        return lines

    @property
    def step(self) -> int:
        """The last step that was logged."""
        return int(self.latest("step") or 0)

    @property
    def is_finished(self) -> bool:
        """Whether the last step has its checkpoint."""
        return self.record.steps in self.workdir.saved_steps()

    @property
    def measured(self) -> list[Line]:
        """The lines that have held-out metrics."""
        return [line for line in self.lines if shortfall(line) is not None]

    @property
    def epochs(self) -> float:
        """The passes over the training data so far."""
        return (self.latest("tokens") or 0) / max(self.record.data["tokens"], 1)

    def latest(self, name: str) -> float | None:
        """The last logged value of a metric."""
        return next((line[name] for line in reversed(self.lines) if name in line), None)

    def values(self, name: str) -> list[float]:
        """Every logged value of a metric."""
        return [line[name] for line in self.lines if name in line]


def find_runs(places: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Finds the runs in some work directories or folders of them, named without what all share."""
    if not places:
        raise UserError("name one work directory or more.")
    found: dict[str, Path] = {}
    for place in places:
        if not (inside := list(_runs_in(files.user_path(place), _DEEPEST))):
            raise UserError(f"{place} is no work directory and holds none; name the --workdir of a run.")
        found |= {str(path) if files.is_remote(path) else path.resolve().as_posix(): path for path in inside}
        if len(found) > MAX_RUNS:
            raise UserError(f"there are over {MAX_RUNS} runs in {place}; name fewer.")
    # A seed's directory is known by the one above it.
    parents = [re.sub(r"[^/]*(/seed-\d+)?$", "", name) for name in found]
    shared = os.path.commonprefix(parents).rfind("/") + 1  # noqa: RUF071  Some may be URLs.
    return [Run(path, name[shared:]) for name, path in found.items()]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if Workdir(folder).has_run():
        yield folder
    elif depth and folder.is_dir():
        with files.reading(folder):
            children = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        for child in children:
            yield from _runs_in(child, depth - 1)
