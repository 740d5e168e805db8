"""An encoder with its heads, and the flat form in which weights are trained, saved and exchanged."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.compute import EXACT, Compute
from mlm.models.decoder import Decoder
from mlm.models.encoder import Encoder
from mlm.models.layers import Parts
from mlm.models.output_loss import Scores
from mlm.models.pretraining_heads import make_head

Weights = dict[str, Array]
"""Arrays by dotted name, such as `encoder.blocks.0.ffn.up.kernel`."""


class Model(nnx.Module):
    def __init__(
        self,
        architecture: Architecture,
        heads: Mapping[str, HeadSpec],
        compute: Compute = EXACT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        parts = Parts(architecture, compute, rngs)
        self.architecture = architecture
        self.encoder = Encoder(parts)
        self.decoder = Decoder(parts) if architecture.decoder_layers else None
        self.heads: Any = nnx.Dict(
            {name: make_head(parts, heads[name], self.encoder) for name in sorted(heads)}
        )

    @property
    def token_table(self) -> Array:
        """[V, D]: the encoder's, which the decoder and tied heads share."""
        return self.encoder.embeddings.tokens.embedding[...]

    def at_masks(self, tokens: Array, segments: Array, at: Array, **options: Array | None) -> Array:
        """The states from which tokens `at` are predicted: the mask decoder's, if there is one."""
        decoding = self.heads["mask_decoder"].positions if "mask_decoder" in self.heads else None
        return self.encoder(tokens, segments, at=at, decoding=decoding, **options)

    def logits(self, head: str, hidden: Array, segments: Array | None = None) -> Array:
        """Applies the named head to the encoder's or the decoder's output."""
        return self.heads[head](hidden, self.token_table, segments)

    def score(self, head: str, hidden: Array, targets: Array) -> Scores:
        """How well the named head predicts `targets` [B, T] from `hidden` [B, T, D]."""
        return self.heads[head].score(hidden, self.token_table, targets)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def weights_of(module: nnx.Module) -> Weights:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(module))}


def followed_tables(names: Container[str]) -> dict[str, str]:
    """Each of a discriminator's tables that moves along with one of its generator's, and that one's name."""
    tables = [f"encoder.embeddings.{table}.embedding" for table in ("tokens", "positions")]
    return {table: f"heads.generator.{table}" for table in tables if f"heads.generator.{table}" in names}


class Blueprint:
    """A model's structure without its numbers, so that pure functions can take weights as an argument."""

    def __init__(self, build: Callable[[nnx.Rngs], Model]) -> None:
        self._build = build
        abstract = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(abstract)
        self._variables = list(nnx.to_flat_state(state))
        self.shapes = {name: tuple(array.shape) for name, array in weights_of(abstract).items()}

    @classmethod
    def of(
        cls, architecture: Architecture, heads: Mapping[str, HeadSpec], compute: Compute = EXACT
    ) -> "Blueprint":
        return cls._of(architecture, tuple(heads.items()), compute)

    @classmethod
    @functools.lru_cache(maxsize=8)  # A base model takes half a second to lay out, on loading and on use.
    def _of(
        cls, architecture: Architecture, heads: tuple[tuple[str, HeadSpec], ...], compute: Compute
    ) -> "Blueprint":
        return cls(lambda rngs: Model(architecture, dict(heads), compute, rngs=rngs))

    def initialise(self, key: jax.Array) -> Weights:
        return weights_of(self._build(nnx.Rngs(key)))

    def bind(self, weights: Mapping[str, Array]) -> Model:
        """The model that holds `weights`, without a copy. Names it has no place for are passed over."""
        variables = {path: variable.replace(weights[_name(path)]) for path, variable in self._variables}
        return nnx.merge(self._graph, nnx.from_flat_state(variables))
