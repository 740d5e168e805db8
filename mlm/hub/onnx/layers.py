"""The layers of `mlm.models` as ONNX nodes, for rows of one text each. T counts queries, R distances."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from flax import nnx

from mlm.hub.onnx.graph import Graph, Value
from mlm.hub.onnx.matrices import Matrices
from mlm.models.attention import SelfAttention
from mlm.models.layers import FeedForward, Linear
from mlm.models.model import Model
from mlm.models.positions import BucketBias, DistanceTable, distance_buckets, log_buckets, rotary_speeds

_UNSEEN = -1e30  # Added to a score. Two of them still add up to a finite number.
# ONNX Runtime knows the two forms of GELU by this order of steps, and runs each as one kernel.
ACTIVATION: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: x * ((x / math.sqrt(2)).op("Erf") + 1.0) * 0.5,
    "gelu_tanh": lambda x: (
        x * 0.5 * (((x + x.op("Pow", 3.0) * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh") + 1.0)
    ),
    "relu": lambda x: x.op("Relu"),
    "silu": lambda x: x * x.op("Sigmoid"),
    "tanh": lambda x: x.op("Tanh"),
}


class Layers:
    """Applies the layers of one model. Its weights keep their names in the graph."""

    def __init__(self, graph: Graph, model: Model, matrices: Matrices) -> None:
        self.graph, self.matrices = graph, matrices
        self._names = {id(part): ".".join(map(str, path)) for path, part in nnx.iter_graph(model)}

    def weight(self, weight: nnx.Variable) -> Value:
        """Stores a weight in the graph, in float32."""
        name, array = self._named(weight)
        return self.graph.constant(array, name)

    def look_up(self, table: nnx.Embed, rows: Value) -> Value:
        """Takes some rows of an embedding table."""
        return self.matrices.rows(rows, *self._named(table.embedding))

    def against(self, table: nnx.Embed, x: Value) -> Value:
        """The product of `x` with each row of `table`."""
        return self.matrices.product(x, *self._named(table.embedding), transposed=True)

    def linear(self, layer: Linear, x: Value) -> Value:
        """Applies a dense layer."""
        y = self.matrices.product(x, *self._named(layer.kernel))
        return y if layer.bias is None else y + self.weight(layer.bias)

    def norm(self, layer: nnx.LayerNorm | nnx.RMSNorm | None, x: Value) -> Value:
        """Applies a norm, if there is one."""
        if layer is None:
            return x
        assert layer.scale is not None
        scale = self.weight(layer.scale)
        if isinstance(layer, nnx.RMSNorm):
            return x / (x.op("Pow", 2.0).op("ReduceMean", axes=[-1]) + layer.epsilon).op("Sqrt") * scale
        bias = [] if layer.bias is None else [self.weight(layer.bias)]
        return x.op("LayerNormalization", scale, *bias, axis=-1, epsilon=float(layer.epsilon))

    def feed_forward(self, layer: FeedForward, x: Value) -> Value:
        """Applies a feed-forward layer."""
        up = ACTIVATION[layer.activation](self.linear(layer.up, x))
        return self.linear(layer.down, up if layer.gate is None else up * self.linear(layer.gate, x))

    def _named(self, weight: nnx.Variable) -> tuple[str, np.ndarray]:
        return self._names[id(weight)], np.asarray(weight.get_value())


class Attention:
    """Holds what the layers share: masks, angles and distances, each made once and only if it is needed."""

    def __init__(
        self,
        layers: Layers,
        relative: BucketBias | DistanceTable | None,
        real: Value,
        places: Value,
        query_places: Value,
    ) -> None:
        """`real` [B, L] is 0.0 at padding and 1.0 elsewhere; the `places` are [L] and [T]."""
        self._layers, self._graph, self._relative = layers, layers.graph, relative
        self._real, self._places, self._query_places = real, places, query_places
        self._bias, self._turn = functools.cache(self._make_bias), functools.cache(self._make_turn)
        self._rows = functools.cache(self._make_rows)

    def __call__(self, layer: SelfAttention, x: Value, query_states: Value) -> Value:
        """What the `query_states` [B, T, D] gather from `x` [B, L, D]."""
        arch = layer.architecture
        query = self._heads(layer, layer.query, query_states)
        key, value = self._heads(layer, layer.key, x), self._heads(layer, layer.value, x)
        if arch.relative_positions == "rotary":
            turn = arch.rotary_base_of(layer.window), arch.head_width
            query = _rotated(query, *self._turn(self._query_places, *turn))
            key = _rotated(key, *self._turn(self._places, *turn))
        scores = query @ key.transpose(0, 1, 3, 2)
        if layer.disentangled:
            scores += self._distance_scores(layer, query, key, scores.op("Shape"))
        mixed = (scores * layer.scale + self._bias(layer.window)).op("Softmax", axis=-1) @ value
        joined = mixed.transpose(0, 2, 1, 3).op("Reshape", [0, 0, arch.heads * arch.head_width])
        return self._layers.linear(layer.output, joined)

    def _heads(self, layer: SelfAttention, projection: Linear, x: Value) -> Value:
        """[B, H, L, K]. In a shape, ONNX takes 0 for the size that is there."""
        shape = [0, 0, layer.architecture.heads, layer.architecture.head_width]
        return self._layers.linear(projection, x).op("Reshape", shape).transpose(0, 2, 1, 3)

    @functools.cached_property
    def _behind(self) -> Value:
        """[T, L]: query minus key."""
        return self._query_places.unsqueeze(1) - self._places

    def _make_bias(self, window: int) -> Value:
        bias = ((self._real - 1.0) * -_UNSEEN).unsqueeze(1, 2)
        if window:
            bias += self._behind.op("Abs").op("Greater", window).as_float() * _UNSEEN
        if isinstance(table := self._relative, BucketBias):
            behind = np.arange(-table.furthest, table.furthest + 1)
            buckets = self._by_distance(
                distance_buckets(-behind, table.buckets, table.furthest, causal=False)
            )
            bias += self._layers.weight(table.table.embedding).transpose(1, 0).op("Gather", buckets, axis=1)
        return bias

    def _make_turn(self, places: Value, base: float, width: int) -> tuple[Value, Value]:
        speeds = rotary_speeds(width, base)
        angles = places.as_float().unsqueeze(1) * np.concatenate([-speeds, speeds])
        return angles.op("Cos"), angles.op("Sin")

    def _by_distance(self, values: np.ndarray) -> Value:
        """[T, L], from `values` for query minus key around 0. The outermost hold for all that lie beyond."""
        reach = len(values) // 2
        return self._graph.constant(values).op("Gather", self._behind.op("Clip", -reach, reach) + reach)

    def _make_rows(self, table: DistanceTable) -> tuple[Value, Value, Value]:
        """The start and end of the rows of `table` that this length uses, and each pair's among them."""
        for doublings in itertools.count():
            behind = np.arange(-(reach := table.furthest << doublings), reach + 1)
            rows = table.span + (
                log_buckets(behind, table.buckets, table.furthest) if table.buckets else behind
            )
            if rows[0] <= 0:
                break
        rows_TL = self._by_distance(np.clip(rows, 0, 2 * table.span - 1))
        start, last = (rows_TL.op(end, keepdims=0).unsqueeze(0) for end in ("ReduceMin", "ReduceMax"))
        return start, last + 1, rows_TL - start

    @functools.cached_property
    def _distances(self) -> Value:
        """[1, R, D]. What is computed from this alone, ONNX Runtime computes once, on loading."""
        table = self._relative
        assert isinstance(table, DistanceTable)
        vectors = table.table.embedding[...][None]
        return self._graph.constant(vectors if table.norm is None else table.norm(vectors), "distances")

    def _distance_scores(self, layer: SelfAttention, query: Value, key: Value, shape_BHTL: Value) -> Value:
        shared = layer.architecture.relative_shares_projections
        to_query, to_key = (layer.query, layer.key) if shared else (layer.distance_query, layer.distance_key)
        start, stop, rows_TL = self._rows(self._relative)
        rows_BHTL = rows_TL.op("Expand", shape_BHTL)
        keys_HRK, queries_HRK = (
            self._heads(layer, projection, self._distances).slice(2, start, stop)
            for projection in (to_key, to_query)
        )
        from_query = (query @ keys_HRK.transpose(0, 1, 3, 2)).op("GatherElements", rows_BHTL, axis=3)
        return from_query + (queries_HRK @ key.transpose(0, 1, 3, 2)).op("GatherElements", rows_BHTL, axis=2)


def _rotated(x: Value, cos: Value, sin: Value) -> Value:
    first, second = x.graph.node("Split", x, outputs=2, axis=-1)
    return x * cos + second.op("Concat", first, axis=-1) * sin
