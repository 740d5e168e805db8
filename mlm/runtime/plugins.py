"""Notices that JAX has an accelerator's plug-in and yet computes on the CPU, as it does without a word."""

import importlib.metadata
import os
import re

import jax

from mlm.errors import UserError

_PLUGIN = re.compile(r"jax[-_](cuda\d+|rocm\d+)[-_](?:plugin|pjrt)|lib(tpu)(?:[-_]nightly)?")


def check_accelerator() -> None:
    """Refuses to train on the CPU by accident."""
    if jax.default_backend() != "cpu" or _wants_cpu():
        return
    installed = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
    plugins = {name: found[1] or found[2] for name in sorted(installed) if (found := _PLUGIN.fullmatch(name))}
    if not plugins:
        return
    ours = installed.get("jaxlib", jax.__version__)
    # Only CUDA's plug-in has the number of the release that it belongs to.
    stale = [name for name, extra in plugins.items() if "cuda" in extra and installed[name] != ours]
    name = (stale or list(plugins))[-1]
    install = f'pip install "jax[{plugins[name]}]=={jax.__version__}"'
    if stale:
        cause = f"does not match jaxlib {ours}, so JAX would train on the CPU. Run `{install}`"
    else:
        cause = (
            "is installed, but JAX found no device through it and would train on the CPU. Check the driver, "
            f"that no other process holds the device, and the versions (`{install}` matches them)"
        )
    raise UserError(f"{name} {installed[name]} {cause}; or ask for the CPU with JAX_PLATFORMS=cpu.")


def _wants_cpu() -> bool:
    settings = jax.config.values
    named = (settings["jax_platforms"] or settings.get("jax_platform_name") or "").partition(",")[0]
    return named == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
