"""First weights with which the heads favour the tokens at +1, -1, +2, -2 and so on.

A query that is turned by some distance matches best the key that far away. Rotary positions do the turning
themselves. Learned ones start as sinusoids in the embeddings' first dimensions, which the heads then read.
"""

import numpy as np

from mlm.models.architecture import Architecture
from mlm.models.model import ModelDef
from mlm.models.positions import rotary_speeds

PEAK_SCORE = 16  # Of a head's favourite neighbour, in nats above a token that is far away.
_SPEEDS = rotary_speeds(64, 10_000)[:16]
_POSITION_SIZE = 1.5  # In a dimension, over a token's. It must outlast what the layers add.


def local_attention_biases(architecture: Architecture) -> dict[str, np.ndarray]:
    """Query and key biases, which rotary positions turn into scores that depend on distance alone."""
    biases = {}
    for path, layer in ModelDef.of(architecture, {}).attention_layers.items():
        own = layer.architecture
        speeds = rotary_speeds(own.head_width, own.rotary_base_of(layer.window))
        lengths, distances = _lengths(speeds, own), _distances(np.arange(own.heads)[:, None])
        for name, angles in {"query": distances * speeds, "key": 0 * distances * speeds}.items():
            bias = np.hstack([lengths * np.cos(angles), lengths * np.sin(angles)])
            biases[f"{path}.{name}.bias"] = bias.astype(np.float32).ravel()
    return biases


def position_width(architecture: Architecture) -> int:
    """The dimensions that learned positions have to themselves: at most a quarter."""
    layers = ModelDef.of(architecture, {}).attention_layers.values()
    shapes = [architecture, *(layer.architecture for layer in layers)]  # A user's block may have other heads.
    sizes = (min(each.width // 8, each.embedding_width // 8, each.head_width // 2) for each in shapes)
    return 2 * min(len(_SPEEDS), *sizes)


def sinusoid_weights(
    architecture: Architecture, width: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Learned positions in the first `width` dimensions, and the matrices that carry and read them."""
    arch, speeds = architecture, _SPEEDS[: width // 2]
    angles = np.arange(arch.position_offset + arch.max_length)[:, None] * speeds
    radius, others = _POSITION_SIZE * 2**0.5, arch.embedding_width - width
    tables = {
        "positions": np.pad(radius * np.hstack([np.cos(angles), np.sin(angles)]), [(0, 0), (0, others)]),
        "types": np.pad(rng.normal(0, 0.25, (arch.token_types, others)), [(0, 0), (width, 0)]),
    }
    std = 1 if arch.init_by_fan_in else arch.init_std
    weights = {f"encoder.embeddings.{name}.embedding": std * table for name, table in tables.items()}
    if arch.embedding_width != arch.width:
        projection = np.pad(rng.normal(0, others**-0.5, (others, arch.width - width)), [(width, 0)] * 2)
        projection[:width, :width] = np.eye(width)
        weights["encoder.embeddings.projection.kernel"] = projection

    radius /= np.sqrt((width * _POSITION_SIZE**2 + others) / arch.embedding_width)  # After the norm.
    for number, (path, layer) in enumerate(ModelDef.of(arch, {}).attention_layers.items()):
        own = layer.architecture
        std, lengths = own.width**-0.5 if own.init_by_fan_in else own.init_std, _lengths(speeds, own) / radius
        # A single head looks each way in turn.
        distances = _distances(np.arange(own.heads) + number % 2 * (own.heads == 1))
        for name, turns in {"query": distances, "key": 0 * distances}.items():
            kernel = std * rng.standard_normal((own.width, own.heads, own.head_width), np.float32)
            kernel[..., :width] = 0
            for head, turn in enumerate(turns):
                cos, sin = (np.diag(lengths * wave(turn * speeds)) for wave in (np.cos, np.sin))
                kernel[:width, head, :width] = np.block([[cos, sin], [-sin, cos]])
            weights[f"{path}.{name}.kernel"] = kernel.reshape(own.width, -1)
    return weights


def _distances(heads: np.ndarray) -> np.ndarray:
    return (-1) ** heads * (1 + heads // 2)


def _lengths(speeds: np.ndarray, architecture: Architecture) -> np.ndarray:
    """Of each pair in a query or a key. The fast pairs tell neighbours apart, so they get the weight."""
    scores = PEAK_SCORE * speeds / speeds.sum()
    return np.sqrt(scores * (architecture.head_width**0.5 if architecture.scale_attention else 1))
