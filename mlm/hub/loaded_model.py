"""A model at rest, whatever it was loaded from."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xxhash

from mlm.config import TASK_LENGTHS
from mlm.console import log
from mlm.errors import UserError
from mlm.models.architecture import USAGE, Architecture, HeadSpec, generator_architecture, masked_lm_head
from mlm.models.model import ModelDef, Weights
from mlm.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from mlm.hub.onnx.session import Session

ONNX_MANIFEST = "export.json"
"""The file by which an ONNX export is known. It is named here so that asking imports no runtime."""

_NOT_IN_FINGERPRINT = ("reading", "score_activation", "similarity")  # They change no logit and no vector.


def usage_of(spec: HeadSpec) -> dict[str, Any]:
    """How a head is meant to be used, for which no config has an entry."""
    return {name: value for name, value in vars(spec).items() if name in USAGE}


@dataclasses.dataclass(frozen=True)
class LastRun:
    """What using a model needs to know about the run that last trained it."""

    heads: list[str]  # Any others were carried along, and no longer fit the encoder.
    length: int
    known_length: int  # Positions beyond it were never trained.
    settings: dict[str, str]  # Those of masking and the losses, as they would be typed.
    pretraining_tokens: int = 0  # Of this run and all before it; 0 unless the first of them was made here.

    def __post_init__(self) -> None:
        lengths_fit = all(isinstance(each, int) and each >= 8 for each in (self.length, self.known_length))
        typed = all(
            re.match(r"masking\.|loss\.", key) and isinstance(text, str)
            for key, text in self.settings.items()
        )
        counted = isinstance(self.pretraining_tokens, int) and self.pretraining_tokens >= 0
        if not (lengths_fit and typed and counted and isinstance(self.heads, list)):
            raise ValueError("its account of the last run is damaged")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadedModel:
    is_onnx: ClassVar[bool] = False

    architecture: Architecture
    heads: dict[str, HeadSpec]  # Only heads that have trained weights.
    weights: Weights  # Float32, with exactly the names and shapes of `ModelDef.of(architecture, heads)`.
    tokenizer: Tokenizer
    unused: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Imported tensors that have no place in the model, under their own names, kept for export."""
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON about the imported checkpoint that this descends from, for export; empty if trained here."""
    history: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON about the run that made it: its `config`, `step`, `steps`, `data` sizes and last `metrics`."""
    last_run: LastRun | None = None
    """Unlike `history`, this survives an export."""
    assumes_prefixes: bool = False
    """Whether the `embed` head's are those of its family, and so no part of what is stored."""
    partial_copy: Path | None = None
    """Its place in the hub's cache, if that may lack its sentence modules and the hub was out of reach."""

    def session(self, head: str) -> "Session | None":
        """What runs `head` if this is an ONNX export; otherwise JAX does, with the `weights`."""
        return None

    @property
    def current_heads(self) -> list[str]:
        """The heads that fit the encoder as it is: a run leaves those that it does not train behind."""
        return [head for head in self.heads if not self.last_run or head in self.last_run.heads]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hex digest of all that the model's logits and vectors depend on, wherever it is stored."""
        stored = dict(self.heads)
        if self.assumes_prefixes and "embed" in stored:
            stored["embed"] = dataclasses.replace(stored["embed"], prefix="", document_prefix="")
        heads = [(name, _chosen(stored[name])) for name in sorted(stored)]
        digest = xxhash.xxh3_128(
            repr((_chosen(self.architecture), heads, self.tokenizer.fingerprint)).encode()
        )
        for name in sorted(self.weights):
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()

    @property
    def known_length(self) -> int:
        """The most tokens that it has been trained on at once."""
        limit = self.architecture.max_length
        return min(self.last_run.known_length, limit) if self.last_run else limit

    @property
    def pretraining_tokens(self) -> int:
        """All that it has been pretrained on, or 0 if that is not known."""
        return self.last_run.pretraining_tokens if self.last_run else 0

    def usual_length(self, task: str, spec: HeadSpec) -> int:
        """The tokens of an input that the head `spec` reads, unless the user says otherwise."""
        return spec.length or min(TASK_LENGTHS.get(task, self.known_length), self.known_length)

    def forget_head(self, head: str) -> None:
        """Drops a head and its weights, so that a run makes it anew."""
        self.heads.pop(head, None)
        for name in [name for name in self.weights if name.startswith(f"heads.{head}.")]:
            del self.weights[name]

    def warn_if_stale(self, head: str) -> None:
        """Warns if the encoder has since been trained without `head`."""
        if head not in self.current_heads:
            log.warning(
                f"the last run trained the encoder without the {head} head, which may no longer fit it."
            )

    def check_fills_masks(self) -> None:
        """Refuses a model that cannot predict a masked token."""
        if "masked_lm" not in self.heads or self.tokenizer.special.mask is None:
            raise UserError(
                "this model has no trained masked-LM head to give the probabilities of masked tokens "
                f"(its heads: {', '.join(self.heads) or 'none'}); choose one that has."
            )
        self.warn_if_stale("masked_lm")

    def check_pooling_is_known(self) -> None:
        """For those who take the mean of the states where there is no `embed` head."""
        if self.partial_copy:
            raise UserError(
                "the hub cannot be asked whether this model has a modules.json, which would say how its "
                f"vectors are made; connect once, or if it has none, name {self.partial_copy} as the model."
            )

    def for_masks(self) -> "LoadedModel":
        """The model that fills in masks: this one, or the generator that it was trained with."""
        has_own = "masked_lm" in self.current_heads
        return self.generator() if "generator" in self.current_heads and not has_own else self

    def generator(self) -> "LoadedModel":
        """The generator of replaced-token detection, as a masked language model in its own right."""
        if (spec := self.heads.get("generator")) is None:
            raise UserError(f"this model has no generator (its heads: {', '.join(self.heads) or 'none'}).")
        self.warn_if_stale("generator")
        architecture = generator_architecture(self.architecture, spec)
        heads = {"masked_lm": masked_lm_head(architecture, tied=spec.tied)}
        if spec.positions:
            heads["mask_decoder"] = HeadSpec(kind="mask_decoder", outputs=0, positions=spec.positions)

        def weight(name: str) -> Any:
            inside = "heads.generator." + (name.split(".", 2)[2] if name.startswith("heads.") else name)
            return self.weights[inside if inside in self.weights else name]  # Or else it is shared.

        weights = {name: weight(name) for name in ModelDef.of(architecture, heads).shapes}
        history: dict[str, Any] = self.history | {"metrics": {}} if self.history else {}
        last_run = self.last_run and dataclasses.replace(self.last_run, heads=list(heads))
        return dataclasses.replace(
            self,
            architecture=architecture,
            heads=heads,
            weights=weights,
            unused={},
            history=history,
            last_run=last_run,
        )


def _chosen(options: Architecture | HeadSpec) -> list[tuple[str, Any]]:
    """Defaults are left out, so that a release that adds an option changes no fingerprint."""
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    if isinstance(options, HeadSpec):  # Without a prefix, there is nothing to leave out.
        options = dataclasses.replace(options, include_prompt=not options.skips_prefix)
    chosen = ((name, value) for name, value in vars(options).items() if value != defaults[name])
    return sorted(each for each in chosen if each[0] not in _NOT_IN_FINGERPRINT)
