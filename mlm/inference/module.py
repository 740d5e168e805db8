"""Notices the changes that a user has made to a model's Flax module."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import Model, ModelDef, weights_of


def changed_model(loaded: LoadedModel, module: Model) -> LoadedModel | None:
    """`loaded` with the weights of `module`, or None if it has them already.

    JAX's arrays are immutable, so a weight has changed only if it is another array.
    """
    ours, theirs = _usual_layout(ModelDef.of(loaded.architecture, loaded.heads)), _layout(module)
    if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise UserError(
            f"model.model no longer has the model's architecture, as {min(odd)} was added, removed or "
            "replaced; change only the values of its weights, or change a copy made with nnx.clone."
        )
    weights = weights_of(module)
    if all(weights[name] is array for name, array in loaded.weights.items()):
        return None
    for _, weight in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        if not isinstance(array := weight.get_value(), jax.Array) or array.dtype != jnp.float32:
            weight.set_value(jnp.array(array, jnp.float32))  # NumPy's arrays could change unseen.
    weights = {name: array for name, array in weights_of(module).items() if name in loaded.weights}
    history = loaded.history and loaded.history | {"metrics": {}}
    return dataclasses.replace(loaded, weights=weights, history=history)


@functools.lru_cache(maxsize=8)
def _usual_layout(model_def: ModelDef) -> dict[str, Any]:
    shapes: Any = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in model_def.shapes.items()}
    return _layout(model_def.bind(shapes))


def _layout(module: Model) -> dict[str, Any]:
    """The class of each layer and the shape of each weight."""
    return {
        ".".join(map(str, path)): type(node) if isinstance(node, nnx.Module) else np.shape(node.get_value())
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Module | nnx.Param)
    }
