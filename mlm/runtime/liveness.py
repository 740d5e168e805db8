"""The memory that a traced program needs at its fullest, estimated without compiling it.

XLA fuses elementwise operations into whatever uses them, so most values never exist. Those that do are what
matrix products and kernels take and give, what reductions give, and costly results that are read twice. Each
is held from where it is made to the last operation that reads it, be that through any number of fused ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map", "remat2"}
_VIEWS = {"reshape", "squeeze", "copy", "stop_gradient", "sharding_constraint", "optimization_barrier"}
_LOOPS = {"scan", "while", "cond"}
_UNFUSED = {"dot_general", "sort", "pallas_call", *_LOOPS}
_REDUCTIONS = ("reduce_", "arg", "cum", "scatter")  # The beginnings of their names.
_COSTLY = {"exp", "log", "erf", "tanh", "logistic", "rsqrt"}
_SCALAR_BYTES = 4


@dataclasses.dataclass(eq=False)
class _Value:
    size: int = 0  # In bytes.
    made_by: str = ""
    operands: Sequence["_Value"] = ()
    stored: bool = False
    costly: bool = False  # To compute again from what is stored.
    readers: int = 0
    depth: int = 0  # The longest chain of stored values that it waits for.


@dataclasses.dataclass(frozen=True)
class _Operation:
    operands: list[_Value]
    results: list[_Value]
    scratch: int = 0  # What the body of a loop needs.


def peak_bytes(jaxpr: core.Jaxpr, platform: str, result_share: float = 1.0) -> int:
    """Arguments do not count, and of each result only a `result_share` does."""
    program = _Program(platform)
    results = program.add(jaxpr, [_Value(stored=True) for _ in jaxpr.invars])
    for value in set(results):
        value.stored, value.size = True, round(result_share * value.size)
    # Going backwards, a value begins to count at its last reader and stops where it is made.
    seen: set[_Value] = set()
    size = peak = 0
    for operation in reversed([*program.in_order(), _Operation(results, [])]):
        made = [value for value in operation.results if value.stored and value in seen]
        if operation.results and not made:
            continue
        waiting = list(operation.operands)
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                size += value.size * value.stored
                waiting += () if value.stored else value.operands
        peak = max(peak, size + operation.scratch)
        size -= sum(value.size for value in made)
    return peak


class _Program:
    """A jaxpr with its calls laid flat."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._operations: list[_Operation] = []

    def add(self, jaxpr: core.Jaxpr, arguments: list[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Value]:
            return [values.get(x, _Value()) if isinstance(x, core.Var) else _Value() for x in atoms]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def in_order(self) -> list[_Operation]:
        """For a CPU, XLA runs everything as early as it can, even what was to be computed again later."""
        if self._platform != "cpu":
            return self._operations
        for operation in self._operations:
            depth = max((value.depth for value in operation.operands), default=0)
            for value in operation.results:
                value.depth = depth + value.stored
        return sorted(self._operations, key=lambda operation: max(value.depth for value in operation.results))

    def _results(self, equation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in _UNFUSED or name == "optimization_barrier" or equation.params.get("differentiated"):
            for value in operands:
                value.stored = True
        if name in _VIEWS:
            return operands[: len(equation.outvars)]
        if name in _CALLS:
            return self.add(bodies[0], operands)
        if name == "reduce_sum" and self._platform == "cpu" and operands[0].made_by == "mul":
            # A library adds up products there, and takes each factor stored and at full size.
            factors = [factor for factor in _factors(operands[0]) if factor.size > _SCALAR_BYTES]
            operands = [self._stored_at(operands[0].size, factor) for factor in factors]
        for value in set(operands):
            value.readers += 1
            value.stored |= value.costly and value.readers > 1
        stored = name in _UNFUSED or name.startswith(_REDUCTIONS)
        costly = name in _COSTLY or any(value.costly and not value.stored for value in operands)
        results = [_Value(_bytes(x.aval), name, operands, stored, costly) for x in equation.outvars]
        scratch = max(peak_bytes(body, self._platform) for body in bodies) if name in _LOOPS else 0
        if results:
            self._operations.append(_Operation(operands, results, scratch))
        return results

    def _stored_at(self, size: int, value: _Value) -> _Value:
        if value.size < size:
            self._operations.append(_Operation([value], [value := _Value(size, operands=[value])]))
        value.stored = True
        return value


def _factors(value: _Value) -> list[_Value]:
    if value.made_by != "mul" or value.stored:
        return [value]
    return [factor for operand in value.operands for factor in _factors(operand)]


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize
