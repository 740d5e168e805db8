"""The memory that a traced program needs at its fullest, for where no compiler can be asked.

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
_CUDNN = {f"dot_product_attention_{way}{suffix}" for way in ("fwd", "bwd") for suffix in ("", "_wrapper")}
_UNFUSED = {"dot_general", "conv_general_dilated", "sort", "pallas_call", *_CUDNN, *_LOOPS}
_REDUCTIONS = ("reduce_", "arg", "cum", "scatter")  # The beginnings of their names.
_COSTLY = {"exp", "log", "erf", "tanh", "logistic", "rsqrt"}


@dataclasses.dataclass(eq=False)
class _Value:
    size: int = 0  # In bytes.
    operands: Sequence["_Value"] = ()
    stored: bool = False
    costly: bool = False  # To compute again from what is stored.
    readers: int = 0


@dataclasses.dataclass(frozen=True)
class _Operation:
    operands: list[_Value]
    results: list[_Value]
    scratch: int = 0  # What the body of a loop needs.


def peak_bytes(jaxpr: core.Jaxpr, result_share: float = 1.0) -> int:
    """Arguments do not count, and of each result only a `result_share` does."""
    program = _Program()
    results = program.add(jaxpr, [_Value(stored=True) for _ in jaxpr.invars])
    for value in set(results):
        value.stored, value.size = True, round(result_share * value.size)
    # Going backwards, a value begins to count at its last reader and stops where it is made.
    seen: set[_Value] = set()
    size = peak = 0
    for operation in reversed([*program.operations, _Operation(results, [])]):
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

    def __init__(self) -> None:
        self.operations: list[_Operation] = []

    def add(self, jaxpr: core.Jaxpr, arguments: list[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Value]:
            return [values.get(x, _Value()) if isinstance(x, core.Var) else _Value() for x in atoms]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _results(self, equation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in _UNFUSED or name == "optimization_barrier" or equation.params.get("differentiated"):
            for value in operands:
                value.stored = True
        if name in _VIEWS:
            return operands[: len(equation.outvars)]
        if name in _CALLS:
            return self.add(bodies[0], operands)
        for value in set(operands):
            value.readers += 1
            value.stored |= value.costly and value.readers > 1
        stored = name in _UNFUSED or name.startswith(_REDUCTIONS)
        costly = name in _COSTLY or any(value.costly and not value.stored for value in operands)
        results = [_Value(_bytes(x.aval), operands, stored, costly) for x in equation.outvars]
        scratch = max(map(peak_bytes, bodies)) if name in _LOOPS else 0
        if results:
            self.operations.append(_Operation(operands, results, scratch))
        return results


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize
