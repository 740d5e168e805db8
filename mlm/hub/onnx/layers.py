"""The small parts of `mlm.models.layers`, as ONNX nodes."""

import math
from collections.abc import Callable

import numpy as np
from flax import nnx

from mlm.hub.onnx.graph import Graph, Value
from mlm.hub.onnx.matrices import Matrices
from mlm.models.layers import FeedForward, Linear
from mlm.models.model import Model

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
