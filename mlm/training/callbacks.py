"""Calls what `callbacks` names, with the step, the metrics and the model."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mlm.config import Config
from mlm.config.checks import callback_names
from mlm.hub.load import model_of_run
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.pretrained import Pretrained
from mlm.models.blocks import unstack
from mlm.models.model import Weights
from mlm.plugins import call_plugin, find_plugin
from mlm.runtime.hosts import Hosts
from mlm.runtime.mesh import Mesh
from mlm.workdir.directory import Workdir


class Callbacks(contextlib.ExitStack):
    """A run's callbacks. Every host makes the same calls, and the first host alone runs them."""

    def __init__(self, config: Config, workdir: Workdir, hosts: Hosts, mesh: Mesh) -> None:
        super().__init__()
        self._config, self._workdir, self._hosts, self._mesh = config, workdir, hosts, mesh
        self._callbacks: dict[str, Any] = {}
        self.failed = False  # On every host. The loop then saves, and raises from the `fault`.
        self.fault: BaseException | None = None

    def open(self, step: int) -> None:
        """Builds those that are classes. Leaving the `with` block closes them."""
        for name in callback_names(self._config) if self._hosts.is_first else []:
            if isinstance(callback := find_plugin("callbacks", name), type):
                config, workdir = copy.deepcopy(self._config), self._workdir.path
                callback = call_plugin(callback, config=config, workdir=workdir, step=step)
                if hasattr(callback, "close"):
                    self.callback(callback.close)
            self._callbacks[name] = callback

    def __call__(self, step: int, metrics: dict[str, float], weights: Weights) -> dict[str, float]:
        """Calls each, and gives `metrics` with those that they returned."""
        if self.failed or not self._config.callbacks:
            return metrics
        result = self._call_each(step, dict(metrics), weights) if self._hosts.is_first else None
        while (agreed := self._hosts.agreed(result)) is None:
            self._mesh.fetch(weights)  # The first host asks for the model, whose shards lie on all.
        self.failed, returned = agreed
        return metrics | returned

    def _call_each(self, step: int, metrics: dict[str, float], weights: Weights) -> tuple[bool, Any]:
        def load() -> LoadedModel:
            self._hosts.agreed(None)
            copies = jax.tree.map(
                jnp.array, self._mesh.fetch(weights)
            )  # The next step donates the originals.
            line = {"step": step} | metrics
            return model_of_run(self._workdir, step, unstack(copies), self._workdir.carried(), line)

        model, returned = _LazyModel(load), dict[str, float]()
        try:
            for name, callback in self._callbacks.items():
                if not isinstance(own := callback(step, metrics | returned, model), Mapping | None):
                    raise TypeError(f"{name} must return None, or numbers by name; it returned {own!r}.")
                # Under a prefix, they can replace none of those that rank checkpoints.
                returned |= {f"callback/{key}": float(value) for key, value in (own or {}).items()}
            kept = weakref.ref(model)
            del model
            if held := kept():  # A callback may use it after the weights have moved on.
                _ = held.loaded
        except (Exception, SystemExit) as error:
            self.fault = error
        return self.fault is not None, returned


class _LazyModel(Pretrained):
    """Copies the weights when it is first used."""

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        if load := vars(self).pop("_load", None):
            super().__init__(load())
        return object.__getattribute__(self, name)
