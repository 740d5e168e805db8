"""An encoder and its heads as an ONNX graph.

It walks the modules of `mlm.models` and takes their weights and options, but restates their arithmetic.
Every export is compared with them, so the two cannot drift apart unseen.
"""

import functools

from flax import nnx

from mlm.hub.onnx.graph import Graph, Value
from mlm.hub.onnx.layers import ACTIVATION, Attention, Layers
from mlm.hub.onnx.matrices import Matrices
from mlm.hub.onnx.session import IDS, MASK, TYPES, output_names
from mlm.models.encoder import Block, Embeddings
from mlm.models.heads import DetectorHead, Head
from mlm.models.model import Model

_BY_TOKEN = ["batch", "length"]


def build_graph(model: Model, heads: list[str], matrices: Matrices | None = None) -> bytes:
    """The serialised graph from token ids to the outputs of these `heads`, by default in float32."""
    graph = Graph()
    writer = _Writer(graph, model, matrices or Matrices())
    for name in heads:
        head, spec = model.heads[name], model.heads[name].spec
        decodes = name == "masked_lm" and "mask_decoder" in model.heads
        decoding = model.heads["mask_decoder"].positions if decodes else None
        states = writer.states(spec.pooling == "first", decoding)
        result, axes = writer.head(head, states), _BY_TOKEN[: 1 if spec.pooling else 2]
        if name in ("answer", "replaced"):  # As transformers has them: [B, L] for each column.
            for column, output in enumerate(output_names(name)):
                graph.output(output, result.op("Gather", column, axis=-1), axes)
        else:
            width = spec.outputs or spec.dense_width or model.architecture.width
            graph.output(output_names(name)[0], result, [*axes, width])
    return graph.model.SerializeToString()


class _Writer(Layers):
    def __init__(self, graph: Graph, model: Model, matrices: Matrices) -> None:
        super().__init__(graph, model, matrices)
        self._in_float = Layers(graph, model, Matrices())
        self._architecture, self._encoder = model.architecture, model.encoder
        self._tokens = graph.input(IDS, _BY_TOKEN)
        self._real = graph.input(MASK, _BY_TOKEN).as_float()
        self._types = graph.input(TYPES, _BY_TOKEN) if model.architecture.token_types > 1 else None
        self._places = graph.constant(0).op("Range", self._tokens.op("Shape").op("Gather", 1), 1)
        self._everywhere = self._attention_from(self._places)
        self.states = functools.cache(self._last_block)
        self._before_last = self._embeddings(self._encoder.embeddings)
        for index in range(len(self._encoder.blocks) - 1):
            self._before_last = self._layer(index, self._before_last)

    def _last_block(self, only_first: bool, decoding: nnx.Embed | None) -> Value:
        """[B, L, D]; or with `only_first` [B, 1, D], which spares most of a layer."""
        x, block, index = self._before_last, self._encoder.blocks[-1], len(self._encoder.blocks) - 1
        if decoding is not None:
            y = x + self.look_up(decoding, self._places)
            y = self._block(block, x, self._block(block, x, y))
        elif only_first and (index or self._encoder.convolution is None):
            y = self._block(block, x, x.slice(1, 0, 1), self._attention_from(self.graph.constant([0])))
        else:
            y = self._layer(index, x)
        return self.norm(self._encoder.final_norm, y)

    def head(self, head: Head, x: Value) -> Value:
        spec = head.spec
        if isinstance(head, DetectorHead):
            x = self.norm(head.input_norm, x + x.slice(1, 0, 1))
        x = self._pooled(x, spec.pooling)
        # A pooled state's last bit varies with the batch, which rounding it to int8 could magnify.
        layers = self._in_float if spec.pooling else self
        x = x if spec.input_scale == 1 else x * float(spec.input_scale)
        x = x if head.dense is None else ACTIVATION[spec.activation](layers.linear(head.dense, x))
        x = self.norm(head.norm, x)
        if spec.outputs:
            x = layers.against(self._encoder.embeddings.tokens if head.output is None else head.output, x)
            x = x if head.bias is None else x + self.weight(head.bias)
        return x / x.op("ReduceL2", axes=[-1]).op("Max", 1e-12) if spec.unit_length else x

    def _attention_from(self, places: Value) -> Attention:
        return Attention(self, self._encoder.relative, self._real, self._places, places)

    def _embeddings(self, layer: Embeddings) -> Value:
        x = self.look_up(layer.tokens, self._tokens)
        if layer.positions is not None:
            x += self.look_up(layer.positions, self._places + self._architecture.position_offset)
        if layer.types is not None:
            x += self.look_up(layer.types, self._types or self.graph.constant(0))
        x = self.norm(layer.norm, x)
        return x if layer.projection is None else self.linear(layer.projection, x)

    def _block(self, block: Block, x: Value, query_states: Value, attend: Attention | None = None) -> Value:
        attend = attend or self._everywhere
        if self._architecture.norm_place == "pre":
            seen = self.norm(block.attention_norm, x)
            query = seen if query_states is x else self.norm(block.attention_norm, query_states)
            x = _residual(query_states, attend(block.attention, seen, query))
            return _residual(x, self.feed_forward(block.ffn, self.norm(block.ffn_norm, x)))
        x = self.norm(block.attention_norm, _residual(query_states, attend(block.attention, x, query_states)))
        return self.norm(block.ffn_norm, _residual(x, self.feed_forward(block.ffn, x)))

    def _layer(self, index: int, before: Value) -> Value:
        """The output of the block at `index`, joined by the convolution if that belongs there."""
        after, layer = self._block(self._encoder.blocks[index], before, before), self._encoder.convolution
        if index or layer is None:
            return after
        taps = self._architecture.convolution_width
        padded = (before * self._real.unsqueeze(2)).op("Pad", [0, taps // 2, 0] * 2)
        neighbours = (padded.op("Gather", self._places + tap, axis=1) for tap in range(taps))
        mixed = self.linear(layer.taps, self.graph.node("Concat", *neighbours, axis=-1)[0])
        return self.norm(layer.norm, after + ACTIVATION[self._architecture.convolution_activation](mixed))

    def _pooled(self, x: Value, pooling: str) -> Value:
        if pooling == "mean":
            shares = self._real / self._real.op("ReduceSum", [1]).op("Max", 1.0)
            return (shares.unsqueeze(1) @ x).op("Squeeze", [1])
        if pooling == "max":
            return (x + (self._real.unsqueeze(2) - 1.0) * 1e30).op("ReduceMax", axes=[1], keepdims=0)
        return x.op("Gather", 0, axis=1) if pooling else x


def _residual(stream: Value, branch: Value) -> Value:
    """ONNX Runtime would fuse an `Add` with the norm after it, into a kernel much slower than the two."""
    return stream.op("Sum", branch)
