"""Duplicate tokens: which tokens count as the same, and a head that starts out finding them.

Tasks on pairs of texts rest on matching a word with its copy. In a short run masked tokens do not teach that,
and they undo a head that begins with it. A loss of its own keeps the head.
"""

import jax.numpy as jnp
import numpy as np

from mlm.models.architecture import Architecture
from mlm.models.model import ModelDef
from mlm.objectives.terms import Batch
from mlm.text.tokenizers import Tokenizer

STEM = 4  # Characters.
# Attention scores, in nats. A token's copy beats [CLS], which beats the token itself and all others.
_COPY, _CLS, _ITSELF = 14, 10, -8


def stems_of(tokenizer: Tokenizer) -> np.ndarray:
    """[V]: one number for all tokens that begin alike but for case, such as "Play" and "playing"."""

    def stem(token: int) -> str:
        surface = tokenizer.surface(token)
        is_whole = tokenizer.is_text[token] and "\ufffd" not in surface  # A byte may be part of a character.
        return surface.casefold().strip()[:STEM] if is_whole else f" {token}"

    return np.unique([stem(token) for token in range(tokenizer.size)], return_inverse=True)[1]


def find_duplicates(row: Batch, stems: np.ndarray, is_text: np.ndarray) -> Batch:
    """Flags the inputs that are `shown` as text, and those that are `duplicated` in their own document."""
    segments, own = row["segments"], jnp.asarray(stems)[row["inputs"]]
    same = (own[:, None] == own) & (segments[:, None] == segments)
    return {"shown": jnp.asarray(is_text)[row["inputs"]] & (segments > 0), "duplicated": same.sum(axis=1) > 1}


def code_width(architecture: Architecture) -> int:
    """The embeddings' dimensions that a stem's code takes, or 0 if the first layer has no head to spare."""
    layers = ModelDef.of(architecture, {}).attention_layers
    own = next((layer.architecture for layer in layers.values()), None)
    if not own or own.heads == 1 or architecture.embedding_width != own.width:
        return 0
    return 2 * max(0, min(own.head_width // 4 - 1, own.width // 8))


def stem_codes(tokenizer: Tokenizer, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """A random row for each stem, with a root mean square of 1. A table's spare rows get their own."""
    codes = rng.standard_normal(shape, np.float32)
    codes /= np.sqrt(np.square(codes).mean(axis=1, keepdims=True))
    codes[: tokenizer.size] = codes[stems_of(tokenizer)]
    return codes


def duplicate_token_head(
    architecture: Architecture, biases: dict[str, np.ndarray], cls: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Makes the first layer's last head attend to a token's copy, or without one to [CLS].

    Codes are compared in the rotary pairs that turn slowly, and the fast ones keep a token from itself.
    `biases` are those of local attention, and `cls` is that token's embedding.
    """
    path, layer = next(iter(ModelDef.of(architecture, {}).attention_layers.items()))
    own, width = layer.architecture, code_width(architecture)
    pairs, scale = own.head_width // 2, own.head_width**0.5 if own.scale_attention else 1
    slowest, fast = pairs - 1, pairs // 4
    slow = (np.arange(slowest - width // 2, slowest) + np.array([[0], [pairs]])).ravel()
    std, cls = own.width**-0.5 if own.init_by_fan_in else own.init_std, (cls - cls.mean()) / cls.std()
    weights = {}
    for name, sign in {"query": 1, "key": -1}.items():
        kernel = std * rng.standard_normal((own.width, own.heads, own.head_width), np.float32)
        bias = biases[f"{path}.{name}.bias"].reshape(own.heads, -1).copy()
        kernel[:, -1] = bias[-1] = 0
        kernel[np.arange(width), -1, slow] = np.sqrt(_COPY * scale / width)
        bias[-1, :fast] = sign * np.sqrt(-_ITSELF * scale / fast)
        if name == "query":
            bias[-1, slowest] = np.sqrt(_CLS * scale)
        else:
            kernel[:, -1, slowest] = np.sqrt(_CLS * scale) * cls / len(cls)
        weights[f"{path}.{name}.kernel"] = kernel.reshape(own.width, -1)
        weights[f"{path}.{name}.bias"] = bias.ravel()
    return weights
