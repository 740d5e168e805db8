"""What sentence-transformers adds to a model: modules, here the `embed` head, or a `CrossEncoder`'s settings.

Releases before 6 and since spell them differently. Both are read; the older way is written, as all load it.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mlm import files
from mlm.errors import UserError
from mlm.hub.family import Link
from mlm.hub.settings import Config, blaming, demand, refuse
from mlm.hub.tensors import SAFETENSORS, TORCH_FILE, Tensors, open_tensors
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import ModelDef, Weights
from mlm.text.tokenizers import Tokenizer

MODULES, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"

_ENCODER_SETTINGS = "sentence_bert_config.json"
_ORDER = ("Transformer", "Pooling", "Dense", "Normalize")
_POOLINGS = {"cls": "first", "mean": "mean", "max": "max"}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Identity": ""}
_CURE = f"To use the encoder alone, copy the model without its {MODULES}."
# Where a cross-encoder's config has its activation: before release 4, and since. The newest have a file.
_OLD_ENTRY, _SECTION = "sbert_ce_default_activation_function", "sentence_transformers"
_SCORE_ACTIVATIONS = {"Identity": "", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_SCORE_CURE = "To get the logits, set it to torch.nn.Identity in a copy of the model."


def module_files(directory: Path) -> Iterator[str]:
    """The files that `read_modules` may need. Later ones depend on earlier ones, so fetch each in turn."""
    yield MODULES
    if (directory / MODULES).is_file():
        yield MODEL_SETTINGS  # A cross-encoder has one too.
    if folders := _folders(directory):
        yield from (_ENCODER_SETTINGS, f"{folders['Pooling']}/config.json")
    if dense := folders.get("Dense"):
        yield from (f"{dense}/config.json", f"{dense}/{SAFETENSORS}")
        if not (directory / dense / SAFETENSORS).exists():
            yield f"{dense}/{TORCH_FILE}"


def has_pooling(directory: Path) -> bool:
    """Whether the model's modules make a vector of a text."""
    return bool(_folders(directory))


def read_modules(
    directory: Path, architecture: Architecture, tokenizer: Tokenizer
) -> tuple[HeadSpec, Tensors] | None:
    """The head, and its tensors as `dense_links` names them; or None if the model has no such modules."""
    if not (folders := _folders(directory)):
        return None
    spec = HeadSpec(
        outputs=0,
        unit_length="Normalize" in folders,
        length=_read_length(directory, architecture, tokenizer),
        **_read_pooling(directory / folders["Pooling"] / "config.json"),
        **_read_model_settings(directory / MODEL_SETTINGS),
    )
    if "Dense" not in folders:
        return spec, {}
    dense = directory / folders["Dense"]
    return dataclasses.replace(spec, **_read_dense(dense / "config.json")), open_tensors(dense)[0]


def dense_links(architecture: Architecture, spec: HeadSpec) -> list[tuple[str, Link]]:
    """Links the weights of an `embed` head to the tensors of a `Dense` module."""
    shapes = ModelDef.of(architecture, {"embed": spec}).shapes
    return [
        ("linear.bias" if name.endswith(".bias") else "linear.weight", Link((name,), shape))
        for name, shape in shapes.items()
        if name.startswith("heads.embed.")
    ]


def write_modules(directory: Path, architecture: Architecture, spec: HeadSpec, weights: Weights) -> None:
    """Writes what comes closest to `spec`; only reading it back shows whether that is exact."""
    tensors = {name: link.join(weights) for name, link in dense_links(architecture, spec)}
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(tensors), *["Normalize"] * spec.unit_length]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    flags = {flag: _POOLINGS.get(mode) == spec.pooling for flag, mode in _POOLING_FLAGS.items()}
    pooling = {"word_embedding_dimension": architecture.width, **flags}
    if not spec.include_prompt:  # Old releases would refuse the entry.
        pooling["include_prompt"] = False
    prompts = {"query": spec.prefix, "document": spec.document_prefix}
    model_settings = {
        "prompts": {name: prompt for name, prompt in prompts.items() if prompt},
        "default_prompt_name": "document" if spec.prefix and spec.prefix == spec.document_prefix else None,
        "similarity_fn_name": spec.similarity,
    }
    for file, settings in {
        MODULES: modules,
        _ENCODER_SETTINGS: {"max_seq_length": spec.length or architecture.max_length, "do_lower_case": False},
        MODEL_SETTINGS: model_settings,
        "1_Pooling/config.json": pooling,
    }.items():
        files.write_json(directory / file, settings)
    if tensors:
        _write_dense(directory / "2_Dense", tensors, spec.activation if spec.dense_width else "")


def read_cross_encoder(config_file: Path, config: Config, spec: HeadSpec) -> HeadSpec:
    """`spec` with the stored activation and default prompt. Any other classifier's comes back as it is."""
    file = config_file.with_name(MODEL_SETTINGS)
    saved = _settings(file) if file.with_name(MODULES).is_file() else {}
    with blaming(file):
        settings = saved if saved.get("model_type") == "CrossEncoder" else {}
        prefix = _default_prompt(settings) or spec.prefix
    with blaming(file if settings.get("activation_fn") else config_file, _SCORE_CURE):
        section = config.get(_SECTION) or {}
        named = settings.get("activation_fn") or section.get("activation_fn") or config.get(_OLD_ENTRY)
        if not named:  # Only a model that says it is a cross-encoder gets their default.
            named = "Sigmoid" if (settings or section) and spec.outputs == 1 else "Identity"
        # Classes get a softmax anyway.
        known = _SCORE_ACTIVATIONS | ({"Softmax": ""} if spec.outputs > 1 else {})
        if (name := _bare_name(named)) not in known:
            refuse("activation_fn", named, known)
    return dataclasses.replace(spec, prefix=prefix, score_activation=known[name])


def with_activation(config: Config, spec: HeadSpec | None) -> dict[str, Any]:
    """`config` with the activation of its classifier, if it has one, in place of an inherited one."""
    entries = {key: value for key, value in config.items() if key not in (_OLD_ENTRY, _SECTION)}
    # Unless it is told otherwise, sentence-transformers puts a sigmoid on a single output.
    if spec and (spec.score_activation or spec.outputs == 1):
        name = next(theirs for theirs, ours in _SCORE_ACTIVATIONS.items() if ours == spec.score_activation)
        entries |= {_OLD_ENTRY: f"torch.nn.{name}", _SECTION: {"activation_fn": f"torch.nn.{name}"}}
    return entries


def _default_prompt(settings: Config) -> str:
    """The prompt that sentence-transformers uses when none is named."""
    name = settings.get("default_prompt_name")
    return str(settings["prompts"][name] or "") if name else ""


def _bare_name(path: str, package: str = "torch.nn.") -> str:
    """The name of one of that package's classes, to look up in a table: nothing is ever imported."""
    return path.rpartition(".")[2] if path.startswith(package) else path


def _write_dense(folder: Path, tensors: dict[str, np.ndarray], activation: str) -> None:
    outputs, inputs = tensors["linear.weight"].shape
    function = next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == activation), "Identity")
    settings = {
        "in_features": inputs,
        "out_features": outputs,
        "bias": "linear.bias" in tensors,
        "activation_function": f"torch.nn.{function}",
    }
    files.write_json(folder / "config.json", settings)
    (folder / SAFETENSORS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))


def _folders(directory: Path) -> dict[str, str]:
    """By kind, where each module is. A pair model lists its encoder alone, and counts as having none."""
    if not (file := directory / MODULES).is_file():
        return {}
    modules = files.read_json(file)
    with blaming(file):
        kinds = [_bare_name(module["type"], "sentence_transformers.") for module in modules]
        if kinds == ["Transformer"]:
            return {}
        if kinds != [*_ORDER[:2], *(kind for kind in _ORDER[2:] if kind in kinds)]:
            raise UserError(
                f"the modules {', '.join(kinds)} are not supported; Transformer and Pooling are, followed "
                f"by at most one Dense and one Normalize. {_CURE}"
            )
        folders = {kind: module["path"] for kind, module in zip(kinds[1:], modules[1:], strict=True)}
        for folder in folders.values():
            if not folder.replace("_", "").replace("-", "").isalnum():
                raise UserError(f"the path {folder!r} is not a folder beside it.")
        return folders


def _settings(file: Path) -> Config:
    return files.read_json(file) if file.is_file() else {}


def _read_pooling(file: Path) -> dict[str, Any]:
    config = files.read_json(file)
    with blaming(file, _CURE):
        flagged = [_POOLING_FLAGS.get(key, key) for key in config if "pooling_mode_" in key and config[key]]
        modes = config.get("pooling_mode") or flagged or "mean"
        mode = modes if isinstance(modes, str) else "+".join(modes)
        return {
            "pooling": _POOLINGS.get(mode) or refuse("pooling_mode", mode, _POOLINGS),
            "include_prompt": bool(config.get("include_prompt", True)),
        }


def _read_model_settings(file: Path) -> dict[str, Any]:
    """The prompts of `encode_query` and `encode_document`; or if it has neither, that of `encode`."""
    config = _settings(file)
    with blaming(file, _CURE):
        demand(config, truncate_dim=None)
        prompts = config.get("prompts") or {}
        query = prompts.get("query") or ""
        document = prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or ""
        if not (query or document):
            query = document = _default_prompt(config)
        similarity = str(config.get("similarity_fn_name") or "cosine").removesuffix("_product")
        return {"prefix": str(query), "document_prefix": str(document), "similarity": similarity}


def _read_length(directory: Path, architecture: Architecture, tokenizer: Tokenizer) -> int:
    file = directory / _ENCODER_SETTINGS
    config, tokenizer_config = _settings(file), _settings(directory / "tokenizer_config.json")
    with blaming(file, _CURE):
        demand(config, query_length=None, document_length=None, query_expansion=None, processing_kwargs={})
        if config.get("do_lower_case") and tokenizer.encode("Ab").ids != tokenizer.encode("ab").ids:
            refuse("do_lower_case", True)
        limit = architecture.max_length
        length = config.get("max_seq_length") or min(tokenizer_config.get("model_max_length", limit), limit)
        if not isinstance(length, int) or length < 3:
            refuse("max_seq_length", length)
        return min(length, limit) if architecture.learned_positions else length


def _read_dense(file: Path) -> dict[str, Any]:
    config = files.read_json(file)
    with blaming(file, _CURE):
        pooled = "sentence_embedding"
        demand(config, use_residual=False, module_input_name=pooled, module_output_name=pooled)
        function = config.get("activation_function", "torch.nn.Tanh")
        if (name := _bare_name(function)) not in _ACTIVATIONS:
            refuse("activation_function", function, _ACTIVATIONS)
        width, bias = int(config["out_features"]), bool(config.get("bias", True))
        if width < 1:
            refuse("out_features", width)
        if activation := _ACTIVATIONS[name]:
            return {"dense_width": width, "dense_bias": bias, "activation": activation}
        return {"outputs": width, "output_bias": bias}
