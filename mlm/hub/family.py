"""What it takes to describe a family of Hugging Face models: options, weight names and heads."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from jax.typing import ArrayLike

from mlm.errors import UserError
from mlm.hub.settings import Config, Options, Setting, entry, read_options
from mlm.models.architecture import Architecture, HeadSpec

Shape = tuple[int, ...]
_CONVOLUTION = "encoder.convolution.taps.kernel"


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    """Where a family keeps one kind of head. Its parts are the names of PyTorch modules."""

    task: str  # How the name of its transformers class ends.
    options: Options
    dense: str = ""
    norm: str = ""
    output: str = ""
    bias_copy: str = ""  # A second name of the output's bias, and in most files the only one.

    @property
    def parts(self) -> set[str]:
        """The names of all its modules."""
        return {self.dense, self.norm, self.output, self.bias_copy} - {""}

    def read(self, config: Config, architecture: Architecture) -> HeadSpec:
        """The head that a Hugging Face config describes."""
        implied = {"dense_width": architecture.width if self.dense else 0, "norm": bool(self.norm)}
        return HeadSpec(**read_options({**implied, **self.options}, config))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    name: str  # How the names of its transformers classes begin.
    prefix: str  # Of the body's tensors. A file without heads leaves it out.
    options: Options
    modules: Mapping[str, str] | Callable[[Architecture], Mapping[str, str]]
    """Their name for each of our modules or single weights, with `{}` for a layer's number.

    Modules that share a name are fused into one matrix, in the order of this table.
    """
    heads: Mapping[str, HeadLayout]
    check: Callable[[Config], None] = lambda config: None  # Refuses entries that no option can express.
    constants: Config = dataclasses.field(default_factory=dict)  # Entries that every export has.
    other_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Spellings that are only read.
    fuses_by_head: bool = False  # A fused matrix holds all of one head's parts before the next head's.
    headless_task: Callable[[Architecture], str] = lambda architecture: "Model"

    def read(self, config: Config) -> Architecture:
        """The architecture that a Hugging Face config describes."""
        self.check(config)
        options = read_options(self.options, config)
        width, heads = options["width"], options["heads"]
        for field in dataclasses.fields(Architecture):
            if field.type is int and not isinstance(value := options.get(field.name, 0), int):
                raise UserError(f"{field.name} must be a whole number, not {value!r}.")
        if "head_width" not in options and (heads < 1 or width % heads):
            raise UserError(f"a width of {width} does not divide among {heads} heads.")
        return Architecture(**({"head_width": width // max(heads, 1), "embedding_width": width} | options))


def within(ours: str, theirs: str, modules: Mapping[str, str]) -> dict[str, str]:
    """A part of `Family.modules` whose names begin alike on each side.

    >>> within("blocks.{}.", "layer.{}.", {"ffn.up": "lin1"})
    {'blocks.{}.ffn.up': 'layer.{}.lin1'}
    """
    return {ours + our_name: theirs + their_name for our_name, their_name in modules.items()}


def belongs(tensor: str, modules: Iterable[str]) -> bool:
    """Whether the tensor of this name is one of `modules`, or lies directly in one."""
    return not {tensor, tensor.rpartition(".")[0]}.isdisjoint(modules)


def numbered_labels(count: int) -> tuple[str, ...]:
    """What transformers calls classes that were given no names."""
    return tuple(f"LABEL_{index}" for index in range(count))


def _read_labels(config: Config) -> tuple[str, ...]:
    if not (names := config.get("id2label")):
        return numbered_labels(config.get("num_labels", config.get("_num_labels", 2)))
    if set(names) != set(map(str, range(len(names)))):
        raise UserError(f"id2label must number its {len(names)} labels from 0, without gaps.")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _write_labels(labels: tuple[str, ...], _: Architecture) -> Config:
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


LABELLED: Options = {
    "outputs": Setting(
        lambda config: len(_read_labels(config)),
        lambda count, arch: _write_labels(numbered_labels(count), arch),
    ),
    "labels": Setting(_read_labels, lambda labels, arch: _write_labels(labels, arch) if labels else {}),
}
"""The options of a head that predicts classes."""


def _read_multi_label(config: Config) -> bool:
    if (kind := config.get("problem_type")) == "regression" and len(_read_labels(config)) > 1:
        raise UserError("problem_type=regression is supported for one label only.")
    return kind == "multi_label_classification"


def _write_outputs(count: int, architecture: Architecture) -> Config:
    kind = "regression" if count == 1 else "single_label_classification"
    return {**_write_labels(numbered_labels(count), architecture), "problem_type": kind}


CLASSIFYING: Options = {
    **LABELLED,
    "outputs": Setting(LABELLED["outputs"].read, _write_outputs),
    "multi_label": Setting(
        _read_multi_label, lambda many, _: {"problem_type": "multi_label_classification"} if many else {}
    ),
}
"""The options of a head that gives a whole text one class, several, or a number."""

ANSWERING: Options = {"outputs": Setting(lambda config: 2, LABELLED["outputs"].write)}
"""An answer's start and end. Transformers counts them as labels, so those of an earlier head must go."""

OVER_VOCABULARY: Options = {"outputs": entry("vocab_size"), "tied": entry("tie_word_embeddings", True)}
"""The options of a head that predicts tokens."""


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
