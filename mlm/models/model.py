"""An encoder with its heads, and the flat form in which weights are trained, saved and exchanged."""

import dataclasses
import functools
import math
from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Sharding

from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.attention import SelfAttention
from mlm.models.block_check import check_block
from mlm.models.blocks import members, stack
from mlm.models.compute import EXACT, Compute
from mlm.models.decoder import Decoder
from mlm.models.encoder import Encoder, block_class
from mlm.models.heads import make_head
from mlm.models.layers import Draw, LayerFactory, draw_normal
from mlm.models.layout import gathered, is_stack
from mlm.models.output_loss import Scores

TOKEN_TABLE = "encoder.embeddings.tokens.embedding"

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
        draw: Draw = draw_normal,
    ) -> None:
        factory = LayerFactory(architecture, compute, rngs, draw)
        self.architecture = architecture
        self.encoder = Encoder(factory)
        self.decoder = Decoder(factory) if architecture.decoder_layers else None
        self.heads: Any = nnx.Dict(
            {name: make_head(factory, heads[name], self.encoder) for name in sorted(heads)}
        )

    @property
    def token_table(self) -> Array:
        """[V, D]: the encoder's, which the decoder and tied heads share."""
        return self.encoder.embeddings.tokens.embedding[...]

    @property
    def mask_positions(self) -> nnx.Embed | None:
        """The mask decoder's table, if there is one."""
        return self.heads["mask_decoder"].positions if "mask_decoder" in self.heads else None

    def at_masks(self, tokens: Array, segments: Array, positions: Array, **options: Array | None) -> Array:
        """The states that predict the tokens at `positions`: the mask decoder's, if there is one."""
        return self.encoder(tokens, segments, positions=positions, decoding=self.mask_positions, **options)

    def logits(self, head: str, hidden: Array, segments: Array | None = None) -> Array:
        """Applies the named head to the encoder's or the decoder's output."""
        return self.heads[head](hidden, self.token_table, segments)

    def score(self, head: str, hidden: Array, targets: Array) -> Scores:
        """How well the named head predicts `targets` [B, T] from `hidden` [B, T, D]."""
        return self.heads[head].score(hidden, self.token_table, targets)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def weights_of(module: nnx.Module) -> Weights:
    """A module's arrays by dotted name."""
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(module))}


def followed_tables(names: Container[str]) -> dict[str, str]:
    """Each of a discriminator's tables that moves along with one of its generator's, and that one's name."""
    tables = [f"encoder.embeddings.{table}.embedding" for table in ("tokens", "positions")]
    return {table: f"heads.generator.{table}" for table in tables if f"heads.generator.{table}" in names}


@dataclasses.dataclass(frozen=True)
class _Undrawn:
    """Stands in for a new matrix until it is known whether, and on which devices, that is wanted."""

    key: Array
    shape: tuple[int, ...]
    std: float
    dtype = jnp.float32


class ModelDef:
    """A model's structure without its numbers, so that pure functions can take weights as an argument."""

    def __init__(
        self, architecture: Architecture, heads: Mapping[str, HeadSpec], compute: Compute = EXACT
    ) -> None:
        self.architecture, self.compute = architecture, compute
        if architecture.has_custom_block:
            check_block(architecture, heads)
        self._build = functools.partial(Model, architecture, heads)
        abstract = nnx.eval_shape(lambda: self._build(compute, rngs=nnx.Rngs(0)))
        self._graph, state = nnx.split(abstract)
        self._variables = list(nnx.to_flat_state(state))
        self.stacked_shapes = {name: tuple(array.shape) for name, array in weights_of(abstract).items()}
        """Of the arrays that the model computes with. Without `compute.scan`, these are the `shapes`."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the weights as they are saved and exchanged, a layer at a time."""
        for name, shape in self.stacked_shapes.items():
            self.shapes |= dict.fromkeys(members(name), shape[1:] if is_stack(name) else shape)
        self.parameters = sum(map(math.prod, self.shapes.values()))
        layers = ((_name(path), layer) for path, layer in nnx.iter_modules(abstract))
        self.attention_layers = {name: layer for name, layer in layers if isinstance(layer, SelfAttention)}
        """By name, and without their weights."""

    @staticmethod
    def of(architecture: Architecture, heads: Mapping[str, HeadSpec], compute: Compute = EXACT) -> "ModelDef":
        """As the constructor, but cached. A block whose class is defined again counts as another."""
        return _defined(architecture, tuple(heads.items()), compute, block_class(architecture))

    def initialise(self, key: jax.Array, shardings: Mapping[str, Sharding] | None = None) -> Weights:
        """New weights: all, or those named in `shardings`. Their values depend on the key alone.

        A device draws only its own part of each matrix.
        """
        new: dict[str, Any] = weights_of(self._build(rngs=nnx.Rngs(key), draw=_Undrawn))

        def made(x: Any, sharding: Sharding | None) -> Array:
            return _drawing(sharding)(x.key, x.shape, x.std) if isinstance(x, _Undrawn) else x

        wanted = dict.fromkeys(new) if shardings is None else shardings
        return {name: made(new[name], sharding) for name, sharding in wanted.items()}

    def bind(self, weights: Mapping[str, Array]) -> Model:
        """The model that holds `weights`, without a copy. Names it has no place for are passed over.

        With `compute.scan`, layers that do not come stacked are stacked here.
        """
        held = {
            name: array if ".blocks." in name else gathered(name, array)  # A block's are gathered as it runs.
            for name, array in stack(weights, self.stacked_shapes).items()
        }
        variables = {path: variable.replace(held[_name(path)]) for path, variable in self._variables}
        return nnx.merge(self._graph, nnx.from_flat_state(variables))


@functools.lru_cache(maxsize=8)  # A base model takes half a second to lay out, on loading and on use.
def _defined(architecture: Architecture, heads: tuple, compute: Compute, _: type) -> ModelDef:
    return ModelDef(architecture, dict(heads), compute)


@functools.cache
def _drawing(sharding: Sharding | None) -> Draw:
    """One small program for each shape. A single one for all the weights would take long to compile."""
    return jax.jit(draw_normal, static_argnums=1, out_shardings=sharding)


@dataclasses.dataclass(frozen=True)
class EmbeddingSubset:
    """The rows of the token table that a task's examples reach, so that only those are trained.

    The others would never have a gradient, and they are most of a small or multilingual model's weights.
    """

    ids: np.ndarray | None = None  # Sorted. Without them, the whole table is trained.

    def narrowed(self, weights: Weights) -> Weights:
        """Cuts the token table down to the subset."""
        return weights if self.ids is None else weights | {TOKEN_TABLE: weights[TOKEN_TABLE][self.ids]}

    def renumbered(self, rows: dict[str, Array]) -> dict[str, Array]:
        """Turns token ids into row numbers of the narrowed table."""
        if self.ids is None:
            return rows
        places = np.searchsorted(self.ids, np.arange(self.ids[-1] + 1)).astype(np.int32)
        return rows | {"tokens": jnp.asarray(places)[rows["tokens"]]}

    def widened(self, narrow: Weights, whole: Weights) -> Weights:
        """Writes the narrowed table back into the `whole` one."""
        if self.ids is None:
            return narrow
        reached = whole[TOKEN_TABLE].at[self.ids]
        table = reached.set(narrow[TOKEN_TABLE], indices_are_sorted=True, unique_indices=True)
        return narrow | {TOKEN_TABLE: table}


WHOLE_TABLE = EmbeddingSubset()
