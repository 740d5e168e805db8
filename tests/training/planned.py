"""Setups of any size that need no text."""

import mlm
from mlm.analysis.plan import NamedMesh, dry_run
from mlm.config import override
from mlm.runtime.devices import find_accelerator
from mlm.runtime.mesh import Mesh


def named(device, count=1):
    return NamedMesh([find_accelerator(device)] * count)


def planned(name, changes, mesh=None):
    config = mlm.load_config(name)
    override(config, {key: str(value) for key, value in changes.items()})
    return dry_run(config, mesh or Mesh())
