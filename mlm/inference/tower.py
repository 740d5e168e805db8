"""An embedding model as a plain Flax NNX module, for another JAX model to hold and train."""

import os
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jax import Array

from mlm.config.trust import trusting
from mlm.console import root_logger_kept
from mlm.errors import UserError
from mlm.hub.load import load_model
from mlm.models.model import ModelDef
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import bucket
from mlm.tasks.embed.objective import MEAN_POOLED

_SHORTEST_ROW = 16


class TextTower(nnx.Module):
    """Maps token ids to the vectors that `embed` gives. All its state is float32 `nnx.Param`s.

    `temperature.scale()` is the factor for cosines that `clip_text` learnt; other models have None there.
    """

    def __init__(self, model: str | os.PathLike[str], *, trust_code: bool = False) -> None:
        """Opens `model` as `mlm.load` does. One not trained to embed gives the mean of its states."""
        with root_logger_kept(), trusting(any_code=trust_code):
            loaded = load_model(os.fspath(model))
        loaded.check_pooling_is_known()
        heads = {"embed": MEAN_POOLED} | {
            name: loaded.heads[name] for name in ("embed", "temperature") if name in loaded.heads
        }
        if heads["embed"].skips_prefix:
            raise UserError(
                f"{model} leaves its prefixes out of pooling (include_prompt=false), which a mask alone "
                "cannot express; embed with mlm.load instead."
            )
        whole = ModelDef.of(loaded.architecture, heads).bind(loaded.weights)
        self.encoder, self.head = whole.encoder, whole.heads["embed"]
        self.temperature = whole.heads["temperature"] if "temperature" in heads else None
        self.tokenizer = loaded.tokenizer
        self.length = loaded.usual_length("embed", heads["embed"])
        self.width: int = heads["embed"].outputs or heads["embed"].dense_width or loaded.architecture.width

    def __call__(self, tokens: Array, mask: Array, *, dropout_key: Array | None = None) -> Array:
        """From `tokens` and `mask` [B, L], as `tokenize` gives them, to [B, width]. A key adds dropout."""
        keys = None if dropout_key is None else jax.random.split(dropout_key, len(tokens))
        states = self.encoder(tokens, mask, dropout_keys=keys)
        return self.head(states, self.encoder.embeddings.tokens.embedding[...], mask)

    def tokenize(
        self, texts: Sequence[str], *, length: int | None = None, query: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and a mask that is 0 on padding: both [B, L] int32. Call it outside `jit`.

        Texts are padded or cut to `length`. Without one, L is a power of two, so that few shapes are
        compiled, and at most the model's own length. Texts get the prefix of a document, or of a `query`.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError("tokenize takes a list of strings; put a single text in brackets.")
        if length is not None and length < 3:
            raise UserError(f"length={length} leaves no room for text; it must be 3 or more.")
        self.encoder.embeddings.architecture.check_length(length or self.length, "length")
        framer = Framer(self.tokenizer, length or self.length)
        items = framer.frame_texts([[text] for text in texts], self.head.spec.prefix_for(query=query))
        sizes = np.array([len(item.tokens) for item in items], np.int32)
        length = length or min(bucket(int(sizes.max(initial=1)), _SHORTEST_ROW), self.length)
        tokens = np.full((len(items), length), self.tokenizer.special.pad, np.int32)
        for row, item in zip(tokens, items, strict=True):
            row[: len(item.tokens)] = item.tokens
        return tokens, (np.arange(length) < sizes[:, None]).astype(np.int32)
