"""What it takes to describe a family of Hugging Face models: options, weight names and heads."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from mlm.errors import UserError
from mlm.hub.settings import Config, Options, read_options
from mlm.models.architecture import Architecture, HeadSpec


@dataclasses.dataclass(frozen=True)
class HeadLayout:
    """Where a family keeps one kind of head. Its parts are the names of PyTorch modules."""

    task: str  # How the name of its transformers class ends.
    options: Options
    _: dataclasses.KW_ONLY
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
