"""Which of our weights make up which PyTorch tensor, and how one becomes the other."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
from jax.typing import ArrayLike

from mlm.hub.family import Family, HeadLayout
from mlm.models.architecture import Architecture

Shape = tuple[int, ...]

_CONVOLUTION = "encoder.convolution.taps.kernel"


@dataclasses.dataclass(frozen=True)
class Link:
    """One PyTorch tensor. Its first axis is the last of a kernel, and the first of any other weight."""

    ours: tuple[str, ...]  # Several, if it fuses them...
    our_shape: Shape
    groups: int = 1  # ...in which case it takes one slice of each in turn, this many times.
    taps: int = 0  # Of a convolution, which is [out, in, taps] there and [taps * in, out] here.

    @property
    def shape(self) -> Shape:
        """The shape of the PyTorch tensor."""
        rows, *rest = self.our_shape[::-1] if self._is_kernel else self.our_shape
        return (rows, rest[0] // self.taps, self.taps) if self.taps else (rows * len(self.ours), *rest)

    @property
    def _is_kernel(self) -> bool:
        return self.ours[0].endswith(".kernel")

    def split(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        """Our weights in `tensor`, as views where that is possible."""
        if self.taps:
            tensor = tensor.swapaxes(1, 2).reshape(len(tensor), -1)
        rest = tensor.shape[1:]
        grouped = tensor.reshape(self.groups, len(self.ours), -1, *rest)
        parts = {name: grouped[:, index].reshape(-1, *rest) for index, name in enumerate(self.ours)}
        return {name: part.T if self._is_kernel else part for name, part in parts.items()}

    def join(self, weights: Mapping[str, ArrayLike]) -> np.ndarray:
        """The inverse of `split`, as one contiguous array."""
        parts = [np.asarray(weights[name], np.float32) for name in self.ours]
        parts = [part.T if self._is_kernel else part for part in parts]
        if self.taps:
            return np.ascontiguousarray(parts[0].reshape(len(parts[0]), self.taps, -1).swapaxes(1, 2))
        grouped = [part.reshape(self.groups, -1, *part.shape[1:]) for part in parts]
        fused = np.concatenate(grouped, axis=1) if len(parts) > 1 else parts[0]
        return np.ascontiguousarray(fused.reshape(self.shape))


def links_of(
    family: Family, architecture: Architecture, heads: Mapping[str, HeadLayout], shapes: Mapping[str, Shape]
) -> list[tuple[str, Link]]:
    """Their name and the link for all weights in `shapes`. A module that heads share comes once for each."""
    table = dict(family.modules(architecture) if callable(family.modules) else family.modules)
    for name, layout in heads.items():
        table |= {f"heads.{name}.{part}": getattr(layout, part) for part in ("dense", "norm", "output")}
        table[f"heads.{name}.bias"] = f"{layout.output}.bias"
    order = list(table)

    members: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for name in shapes:
        pattern = re.sub(r"\.\d+\.", ".{}.", name)
        module, _, leaf = pattern.rpartition(".")
        key, ending = (
            (pattern, "") if pattern in table else (module, ".bias" if leaf == "bias" else ".weight")
        )
        theirs = table[key].format(*re.findall(r"\.(\d+)\.", name)) + ending
        head = name.split(".")[1] if name.startswith("heads.") else ""
        members.setdefault((theirs, head), []).append((order.index(key), name))

    links = []
    for (theirs, _), ranked in members.items():
        ours = tuple(name for _, name in sorted(ranked))
        groups = architecture.heads if family.fuses_by_head and len(ours) > 1 else 1
        taps = architecture.convolution_width if ours == (_CONVOLUTION,) else 0
        links.append((theirs, Link(ours, shapes[ours[0]], groups, taps)))
    return links
