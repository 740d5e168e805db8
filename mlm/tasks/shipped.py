"""Finds tasks by name."""

from typing import Any

from mlm.errors import UserError, suggest
from mlm.plugins import SHIPPED, find_plugin
from mlm.tasks.base import Task

_OBJECTIVES = {name: find_plugin("objective", name) for name in SHIPPED["objective"]}
TASKS: dict[str, type[Task[Any]]] = {n: found for n, found in _OBJECTIVES.items() if issubclass(found, Task)}


def find_task(name: str) -> type[Task[Any]]:
    """A shipped task by name, or one from outside the package as `module:Class`."""
    found = find_plugin("objective", name) if ":" in name else TASKS.get(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"the task {name} is not known; {suggest(name, TASKS)}")
    return found
