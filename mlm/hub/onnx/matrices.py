"""How a graph reads the model's matrices: in float32, or in int8 with a scale for each token.

ONNX Runtime's own quantiser gives a whole batch one scale, so a text's outputs would depend on the others.
"""

import functools
import math
import re
from collections.abc import Callable, Collection

import numpy as np
import onnx
import scipy.linalg

from mlm.hub.onnx.graph import Graph, Value

TRIED = "layer_in_int8"

_SMALLEST_SIDE = 16  # Thinner matrices cost little, and are left as floats.
_ZERO = np.uint8(128)  # The fast kernels take unsigned activations and signed weights.
_TINY = 1e-30  # Keeps a row of zeros from dividing by zero.
_ROTATED_TOGETHER = 32  # Channels. Four times as many took only a seventh more off ModernBERT's error.

Route = Callable[[], Value]


class Matrices:
    """Reads each matrix, which has its weight's name, in float32."""

    def product(self, x: Value, name: str, matrix: np.ndarray, *, transposed: bool = False) -> Value:
        """`x @ matrix`, or `x @ matrix.T`, which the graph turns so that it holds a tied table once."""
        stored = x.graph.constant(matrix, name)
        return x @ (stored.transpose(1, 0) if transposed else stored)

    def rows(self, numbers: Value, name: str, table: np.ndarray) -> Value:
        """Looks up rows of `table`."""
        return numbers.graph.constant(table, name).op("Gather", numbers)


class Int8Matrices(Matrices):
    def __init__(self, in_float: Collection[str] = (), *, rotated: bool = False) -> None:
        """All layers but those `in_float` are quantised.

        If `rotated`, activations and weights are first multiplied by a Hadamard matrix, which leaves their
        product as it is and spreads an outlier over many channels (QuaRot: Ashkboos et al. 2024).
        """
        self.in_float, self.rotated = in_float, rotated
        self.layers: dict[str, dict[str, int]] = {}
        """The layers that a graph has read, each with the sizes of its matrices."""

    def product(self, x: Value, name: str, matrix: np.ndarray, *, transposed: bool = False) -> Value:
        def quantised() -> Value:
            if transposed:  # A table is never rotated, since its rows may be looked up too.
                weights, scales = self._stored(x.graph, name, *quantise(matrix))
                return _int8_product(x, weights.transpose(1, 0), scales)
            turned, rows = _rotate(x, matrix.T) if self.rotated else (x, matrix.T)
            values, row_scales = quantise(rows)
            return _int8_product(turned, *self._stored(x.graph, name, values.T, row_scales))

        exact = functools.partial(super().product, x, name, matrix, transposed=transposed)
        return self._read(x.graph, name, matrix, quantised, exact)

    def rows(self, numbers: Value, name: str, table: np.ndarray) -> Value:
        def quantised() -> Value:
            weights, scales = self._stored(numbers.graph, name, *quantise(table))
            return weights.op("Gather", numbers).as_float() * scales.op("Gather", numbers).unsqueeze(-1)

        exact = functools.partial(super().rows, numbers, name, table)
        return self._read(numbers.graph, name, table, quantised, exact)

    def _read(self, graph: Graph, name: str, matrix: np.ndarray, quantised: Route, exact: Route) -> Value:
        if min(matrix.shape) < _SMALLEST_SIDE:
            return exact()
        self.layers.setdefault(layer := layer_of(name), {})[name] = matrix.size
        return self._choose(graph, layer, quantised, exact)

    def _choose(self, graph: Graph, layer: str, quantised: Route, exact: Route) -> Value:
        return exact() if layer in self.in_float else quantised()

    def _stored(self, graph: Graph, name: str, values: np.ndarray, scales: np.ndarray) -> tuple[Value, Value]:
        return graph.constant(values, f"{name}.int8"), graph.constant(scales, f"{name}.scales")


class TrialMatrices(Int8Matrices):
    """One graph for trying each layer in int8 by itself: the input `TRIED` is its place in `layers`."""

    def __init__(self) -> None:
        super().__init__(rotated=True)
        self.inputs: dict[str, np.ndarray] = {}
        """The int8 weights. Stored beside the floats, they could take a graph past protobuf's limit."""

    def _choose(self, graph: Graph, layer: str, quantised: Route, exact: Route) -> Value:
        is_tried = graph.input(TRIED, []).op("Equal", list(self.layers).index(layer))
        return graph.either(is_tried, quantised, exact)

    def _stored(self, graph: Graph, name: str, values: np.ndarray, scales: np.ndarray) -> tuple[Value, Value]:
        self.inputs[f"{name}.int8"] = np.ascontiguousarray(values)
        weights = graph.input(f"{name}.int8", values.shape, onnx.TensorProto.INT8)
        return weights, graph.constant(scales, f"{name}.scales")


def layer_of(name: str) -> str:
    """Matrices that read the same activations share their rounding, and so count as one layer.

    >>> layer_of("encoder.blocks.3.attention.key.kernel"), layer_of("encoder.blocks.3.ffn.gate.kernel")
    ('encoder.blocks.3.attention.qkv', 'encoder.blocks.3.ffn.up')
    """
    return re.sub(r"\.(query|key|value)$", ".qkv", name.rpartition(".")[0]).replace(".gate", ".up")


def quantise(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`rows` [N, D] as int8 values, and a scale for each row.

    Without VNNI, x86 adds the products of two adjacent weights in 16 bits. With activations of up to 255,
    that overflows unless the sum of the two weights fits in a byte too.

    >>> quantise(np.float32([[1, 0, 0, -3], [3, 1, 0, 0]]))[0].tolist()
    [[42, 0, 0, -127], [95, 32, 0, 0]]
    """
    largest = np.maximum(np.abs(rows).max(axis=1), np.abs(rows[:, 1:] + rows[:, :-1]).max(axis=1))
    scales = np.maximum(largest, np.float32(_TINY)) / np.float32(127)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def _rotate(x: Value, rows: np.ndarray) -> tuple[Value, np.ndarray]:
    """`x` [B, L, D] and `rows` [N, D], both turned by the same orthogonal matrix."""
    width = rows.shape[1]
    block = math.gcd(width, _ROTATED_TOGETHER)
    hadamard = (scipy.linalg.hadamard(block) / math.sqrt(block)).astype(np.float32)
    turned = x.op("Reshape", (0, 0, width // block, block)) @ x.graph.constant(hadamard, f"hadamard_{block}")
    return turned.op("Reshape", (0, 0, width)), (rows.reshape(-1, block) @ hadamard).reshape(rows.shape)


def _int8_product(x: Value, weights: Value, weight_scales: Value) -> Value:
    """ONNX Runtime merges the nodes that round the same `x` again, as for queries, keys and values."""
    largest = x.op("ReduceMax", axes=[-1]).op("Max", x.op("ReduceMin", axes=[-1]).op("Neg"), _TINY)
    token_scales = largest / 127.0
    sums = (x / token_scales).op("QuantizeLinear", 1.0, _ZERO).op("MatMulInteger", weights, _ZERO)
    return sums.as_float() * weight_scales * token_scales
