"""Restates a few-shot classifier, which pools and normalises, in the terms of transformers' classes.

Most of those read only the first token. So one more layer, of even attention, puts the mean there.
"""

import dataclasses
from typing import Any

import numpy as np

from mlm.errors import UserError
from mlm.hub.fitting import closest_family
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import ModelDef

_HEAD = "heads.classify."
# The residual adds the first token's own state, so the mean is amplified: by this in two matrices, after
# shrinking the states so that float16 still holds the result.
_GAIN, _SHRINK = 256.0, 1 / 64
_NEAR_ZERO = 1e-3  # Where tanh is a straight line. A rectifier is one from...
_WELL_ABOVE_ZERO = 8.0


def with_family_head(loaded: LoadedModel) -> LoadedModel:
    """The same function of a text. Any other model comes back as it is."""
    spec, arch = loaded.heads.get("classify"), loaded.architecture
    if "classify" not in loaded.current_heads or spec is None or not spec.norm or spec.dense_width:
        return loaded
    body = {name: np.asarray(x) for name, x in loaded.weights.items() if not name.startswith("heads.")}
    fit = closest_family(dataclasses.replace(loaded, heads={}))
    if (layout := fit.family.heads.get("classify")) is None:
        return loaded
    head = {
        name.removeprefix(_HEAD): np.asarray(x)
        for name, x in loaded.weights.items()
        if name.startswith(_HEAD)
    }
    pooling = {"first": "cls"}.get(spec.pooling, spec.pooling)
    theirs = layout.read({**fit.config, "classifier_pooling": pooling, "classifier_bias": True}, arch)
    norm = "encoder.final_norm." if theirs.norm else _HEAD + "norm."  # It bounds what the activation gets.
    size, offset = (float(np.abs(loaded.weights.get(norm + part, 0)).max()) for part in ("scale", "bias"))
    is_tanh, bound = theirs.activation == "tanh", size * arch.width**0.5 + offset
    scale, shift = (_NEAR_ZERO, 0.0) if is_tanh else (1.0, bound + _WELL_ABOVE_ZERO)
    matrix = head["output.embedding"].astype(np.float64)
    new = {"dense.kernel": scale * np.eye(arch.width), "dense.bias": np.full(arch.width, shift)}
    if theirs.norm:  # ModernBERT pools as asked, and its norm takes the shift out again.
        new |= head
    else:
        arch, body = _with_pooling_layer(arch, body, spec, head)
        new |= {"output.embedding": matrix / scale, "bias": head["bias"] - shift * matrix.sum(axis=1)}
    options = {
        name: getattr(theirs, name) for name in ("pooling", "dense_width", "dense_bias", "activation", "norm")
    }
    weights: Any = body | {_HEAD + name: x.astype(np.float32) for name, x in new.items()}
    heads = {"classify": dataclasses.replace(spec, **options)}  # The others would not fit the new layer.
    return dataclasses.replace(loaded, architecture=arch, heads=heads, weights=weights, unused={})


def _with_pooling_layer(
    arch: Architecture, body: dict[str, np.ndarray], spec: HeadSpec, head: dict[str, np.ndarray]
) -> tuple[Architecture, dict[str, np.ndarray]]:
    if (
        arch.shared_layers
        or arch.norm_place == "pre"
        or arch.relative_positions == "buckets"
        or spec.pooling == "max"
    ):
        raise UserError(
            "transformers has no class that pools as this few-shot classifier does; use --format=onnx, or "
            "train it with --config.task.few_shot=false."
        )
    if spec.pooling == "mean":
        last = f"encoder.blocks.{arch.layers - 1}.ffn_norm."
        body = body | {name: x * np.float32(_SHRINK) for name, x in body.items() if name.startswith(last)}
    layer, arch = f"encoder.blocks.{arch.layers}.", dataclasses.replace(arch, layers=arch.layers + 1)
    shapes = {name: shape for name, shape in ModelDef.of(arch, {}).shapes.items() if name.startswith(layer)}
    own = {
        "attention.value.kernel": np.eye(arch.width) * _GAIN,
        "attention.output.kernel": np.eye(arch.width) * _GAIN * (spec.pooling == "mean"),
        "attention_norm.scale": np.ones(arch.width),
        "ffn_norm.scale": head["norm.scale"],
        "ffn_norm.bias": head["norm.bias"],
    }
    added = {name: own.get(name.removeprefix(layer), np.zeros(shape)) for name, shape in shapes.items()}
    return arch, body | {name: x.astype(np.float32) for name, x in added.items()}
