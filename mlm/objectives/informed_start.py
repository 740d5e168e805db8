"""What a new encoder knows before its first step: which tokens are alike, and where to look."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from mlm.config import Config
from mlm.console import log
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import TOKEN_TABLE
from mlm.objectives.duplicates import code_width, duplicate_token_head, stem_codes
from mlm.objectives.local_attention import local_attention_biases, position_width, sinusoid_weights
from mlm.objectives.packed_text import PackedText

NOISE = 0.25  # In a token vector, so that no two are the same.


def informed_weights(
    config: Config, arch: Architecture, heads: Mapping[str, HeadSpec], data: Any
) -> dict[str, Any]:
    """A generator shares the tables, but its attention starts at random.

    With local attention its samples fit their neighbours at once, and the detector has nothing easy to learn.
    """
    weights, rng = {}, np.random.default_rng(config.seed)
    is_rotary = arch.relative_positions == "rotary"
    taken = position_width(arch) if config.start.local_attention and not is_rotary else 0
    coded = code_width(arch) if config.start.local_attention and is_rotary and "duplicates" in heads else 0
    shape = arch.vocab_size, arch.embedding_width - taken - coded
    if config.start.token_vectors:
        log.info("Counting the tokens' neighbours, for their first vectors.")
        # Hosts with other processors would round differently, and their copies must be the same.
        weights[TOKEN_TABLE] = multihost_utils.broadcast_one_to_all(_counted_vectors(*shape, data, rng))
        # The table acts as if it were larger by the gain: here in the logits, and through a lower rate.
        # One that really was would hardly move in fine-tuning.
        gains = np.full(arch.embedding_width, config.start.gain, np.float32)
        weights |= {f"heads.{n}.norm.scale": gains.copy() for n, h in heads.items() if h.tied and h.norm}
    elif taken or coded:
        weights[TOKEN_TABLE] = rng.standard_normal(shape, np.float32)
    if coded:
        codes = stem_codes(data.objective.tokenizer, (arch.vocab_size, coded), rng)
        weights[TOKEN_TABLE] = np.hstack([codes, weights[TOKEN_TABLE]])
    if weights:
        std = 1 if arch.init_by_fan_in else arch.init_std
        weights[TOKEN_TABLE] = np.pad(std * weights[TOKEN_TABLE], [(0, 0), (taken, 0)])
    if taken or (config.start.local_attention and is_rotary):
        weights |= sinusoid_weights(arch, taken, rng) if taken else local_attention_biases(arch)
    if coded:
        cls = weights[TOKEN_TABLE][data.objective.tokenizer.special.start]
        weights |= duplicate_token_head(arch, weights, cls, rng)
    return weights


def _counted_vectors(vocabulary: int, width: int, data: PackedText, rng: np.random.Generator) -> np.ndarray:
    from mlm.objectives import token_vectors  # SciPy's sparse arrays are slow to import.

    sample = data.sample(min(token_vectors.TOKENS_PER_ID * vocabulary, token_vectors.MAX_TOKENS))
    vectors = token_vectors.token_vectors(token_vectors.count_neighbours(sample, vocabulary), width, rng)
    return vectors + NOISE * rng.standard_normal(vectors.shape, np.float32)
