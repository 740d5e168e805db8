"""What sentence-transformers adds to a classifier when it saves it as a `CrossEncoder`."""

import dataclasses
from pathlib import Path
from typing import Any

from mlm import files
from mlm.hub.sentence_modules import MODEL_SETTINGS, MODULES, default_prompt, torch_class
from mlm.hub.settings import Config, blaming, refuse
from mlm.models.architecture import HeadSpec

# Where `config.json` has the activation: before release 4, and since. The newest have a file for it.
_OLD_ENTRY, _SECTION = "sbert_ce_default_activation_function", "sentence_transformers"
_ACTIVATIONS = {"Identity": "", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_CURE = "To get the logits, set it to torch.nn.Identity in a copy of the model."


def read_cross_encoder(config_file: Path, config: Config, spec: HeadSpec) -> HeadSpec:
    """`spec` with the stored activation and default prompt. Any other classifier's comes back as it is."""
    file, settings = config_file.with_name(MODEL_SETTINGS), {}
    if file.is_file() and file.with_name(MODULES).is_file():
        saved = files.read_json(file)
        with blaming(file):
            if saved.get("model_type") == "CrossEncoder":
                settings = saved
                spec = dataclasses.replace(spec, prefix=default_prompt(settings) or spec.prefix)
    with blaming(file if settings.get("activation_fn") else config_file, _CURE):
        section = config.get(_SECTION) or {}
        named = settings.get("activation_fn") or section.get("activation_fn") or config.get(_OLD_ENTRY)
        if not named:  # Only a model that says it is a cross-encoder gets their default.
            named = "Sigmoid" if (settings or section) and spec.outputs == 1 else "Identity"
        known = _ACTIVATIONS | ({"Softmax": ""} if spec.outputs > 1 else {})  # Classes get one anyway.
        if (name := torch_class(named)) not in known:
            refuse("activation_fn", named, known)
    return dataclasses.replace(spec, score_activation=known[name])


def with_activation(config: Config, spec: HeadSpec | None) -> dict[str, Any]:
    """`config` with the activation of its classifier, if it has one, in place of an inherited one."""
    entries = {key: value for key, value in config.items() if key not in (_OLD_ENTRY, _SECTION)}
    # Unless it is told otherwise, sentence-transformers puts a sigmoid on a single output.
    if spec and (spec.score_activation or spec.outputs == 1):
        name = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == spec.score_activation)
        entries |= {_OLD_ENTRY: f"torch.nn.{name}", _SECTION: {"activation_fn": f"torch.nn.{name}"}}
    return entries
