"""A way to write an ONNX graph that reads like array code."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17  # The first with LayerNormalization. No later operator is needed, so older runtimes will do.

Axes = Sequence[str | int]


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of the graph. Python numbers that meet it become float32 or int64 constants."""

    graph: "Graph"
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        """Applies the ONNX operator `kind` to this value and `others`."""
        return self.graph.node(kind, self, *others, **attributes)[0]

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def transpose(self, *axes: int) -> "Value":
        """Puts the axes in this order."""
        return self.op("Transpose", perm=axes)

    def unsqueeze(self, *axes: int) -> "Value":
        """Inserts axes of size 1."""
        return self.op("Unsqueeze", axes)

    def slice(self, axis: int, start: Any, stop: Any) -> "Value":
        """An end is a number, or a value of the shape [1]."""
        return self.op("Slice", *([end] if isinstance(end, int) else end for end in (start, stop, axis)))

    def as_float(self) -> "Value":
        """Casts to float32."""
        return self.op("Cast", to=onnx.TensorProto.FLOAT)


class Graph:
    def __init__(self) -> None:
        self.model = helper.make_model_gen_version(
            helper.make_graph([], "mlm", [], []),
            producer_name="mlm",
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        self._graph = self.model.graph
        self._nodes = self._graph.node  # Or those of the branch that is being written.
        self._stored: set[str] = set()
        self._numbers = itertools.count()

    def input(self, name: str, axes: Axes, kind: int = onnx.TensorProto.INT64) -> Value:
        """Declares an input, once however often it is asked for."""
        if name not in self._stored:
            self._graph.input.append(helper.make_tensor_value_info(name, kind, axes))
            self._stored.add(name)
        return Value(self, name)

    def output(self, name: str, value: Value, axes: Axes) -> None:
        """Declares `value` as an output."""
        self._graph.node.append(helper.make_node("Identity", [value.name], [name], name))
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, axes))

    def constant(self, array: Any, name: str = "") -> Value:
        """An array that has a `name` is stored once, however often it is asked for."""
        if isinstance(array, int | float | tuple | np.generic):  # Shared, so that equal nodes can be merged.
            name = f"{type(array).__name__}_{array}"
        name = name or f"constant_{len(self._stored)}"
        if name not in self._stored:
            array = np.asarray(array)
            if array.dtype not in (np.int8, np.uint8):
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            self._stored.add(name)
        return Value(self, name)

    def node(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        """Adds a node, and returns its outputs."""
        name = f"{kind}_{next(self._numbers)}"
        given = [(each if isinstance(each, Value) else self.constant(each)).name for each in inputs]
        made = [f"{name}_{number}" for number in range(outputs)]
        self._nodes.append(helper.make_node(kind, given, made, name, **attributes))
        return [Value(self, each) for each in made]

    def either(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """Only the branch that `condition` chooses is run."""
        outer, branches = self._nodes, {}
        for name, write in {"then_branch": then, "else_branch": otherwise}.items():
            branches[name] = branch = helper.make_graph([], name, [], [])
            self._nodes = branch.node
            branch.output.append(helper.make_tensor_value_info(write().name, onnx.TensorProto.FLOAT, None))
        self._nodes = outer
        return condition.op("If", **branches)
