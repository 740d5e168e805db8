"""What a new encoder knows before its first step: which tokens are alike, and to look at its neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from mlm.config import Config
from mlm.console import log
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef
from mlm.models.positions import rotary_speeds
from mlm.objectives.packed_text import PackedText

NOISE = 0.25  # In a token vector, so that no two are the same.
PEAK_SCORE = 16  # Of a head's favourite neighbour, in nats above a token that is far away.


def informed_weights(
    config: Config, stacks: Sequence[Architecture], heads: Mapping[str, HeadSpec], data: Any
) -> dict[str, Any]:
    """`stacks` are the model's architecture, and then any generator's, which shares the token table."""
    weights = {}
    if config.start.token_vectors:
        log.info("Counting the tokens' neighbours, for their first vectors.")
        # Hosts with other processors would round differently, and their copies must be the same.
        weights[TOKEN_TABLE] = multihost_utils.broadcast_one_to_all(
            _token_table(stacks[0], data, config.seed)
        )
        # The table acts as if it were larger by the gain: here in the logits, and through a lower rate.
        # One that really was would hardly move in fine-tuning.
        gains = np.full(stacks[0].embedding_width, config.start.gain, np.float32)
        weights |= {f"heads.{n}.norm.scale": gains.copy() for n, h in heads.items() if h.tied and h.norm}
    if config.start.local_attention:
        for prefix, stack in zip(("", "heads.generator."), stacks, strict=False):
            weights |= {prefix + name: bias for name, bias in local_attention_biases(stack).items()}
    return weights


def local_attention_biases(architecture: Architecture) -> dict[str, np.ndarray]:
    """Query and key biases with which the heads favour the tokens at +1, -1, +2, -2 and so on.

    Rotary positions turn two constant vectors into scores that depend on distance alone. A query that is
    already turned by some distance matches best the key that far away.
    """
    biases = {}
    for path, layer in ModelDef.of(architecture, {}).attention_layers.items():
        own = layer.architecture
        heads = np.arange(own.heads)[:, None]
        distances = (-1) ** heads * (1 + heads // 2)
        speeds = rotary_speeds(own.head_width, own.rotary_base_of(layer.window))
        # The fast pairs tell neighbours apart, so they get the weight. The slow ones stay free for content.
        scores = PEAK_SCORE * speeds / speeds.sum()
        lengths = np.sqrt(scores * (own.head_width**0.5 if own.scale_attention else 1))
        for name, angles in {"query": distances * speeds, "key": 0 * distances * speeds}.items():
            bias = np.hstack([lengths * np.cos(angles), lengths * np.sin(angles)])
            biases[f"{path}.{name}.bias"] = bias.astype(np.float32).ravel()
    return biases


def _token_table(architecture: Architecture, data: PackedText, seed: int) -> np.ndarray:
    from mlm.objectives import token_vectors  # SciPy's sparse arrays are slow to import.

    vocabulary, rng = architecture.vocab_size, np.random.default_rng(seed)
    sample = data.sample(min(token_vectors.TOKENS_PER_ID * vocabulary, token_vectors.MAX_TOKENS))
    counts = token_vectors.count_neighbours(sample, vocabulary)
    vectors = token_vectors.token_vectors(counts, architecture.embedding_width, rng)
    table = vectors + NOISE * rng.standard_normal(vectors.shape, np.float32)
    return table if architecture.init_by_fan_in else architecture.init_std * table
