"""The modules that sentence-transformers puts after an encoder, which here are the `embed` head.

Releases before 6 and since spell them differently. Both are read; the older way is written, as all load it.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.links import Link
from mlm.hub.settings import Config, blaming, demand, refuse
from mlm.hub.tensors import SAFETENSORS, TORCH_FILE, Tensors, open_tensors
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Blueprint, Weights
from mlm.text.tokenizers import Tokenizer

MODULES = "modules.json"

_ENCODER_SETTINGS, _MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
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


def module_files(directory: Path) -> Iterator[str]:
    """The files that `read_modules` may need. Later ones depend on earlier ones, so fetch each in turn."""
    yield MODULES
    if folders := _folders(directory):
        yield from (_ENCODER_SETTINGS, _MODEL_SETTINGS, f"{folders['Pooling']}/config.json")
    if dense := folders.get("Dense"):
        yield from (f"{dense}/config.json", f"{dense}/{SAFETENSORS}")
        if not (directory / dense / SAFETENSORS).exists():
            yield f"{dense}/{TORCH_FILE}"


def read_modules(
    directory: Path, architecture: Architecture, tokenizer: Tokenizer
) -> tuple[HeadSpec, Tensors] | None:
    """The head, and its tensors as `dense_links` names them; or None if the model has no such modules."""
    if not (folders := _folders(directory)):
        return None
    prefix = _read_query_prompt(directory / _MODEL_SETTINGS, normalised="Normalize" in folders)
    spec = HeadSpec(
        outputs=0,
        pooling=_read_pooling(directory / folders["Pooling"] / "config.json", prefix),
        unit_length="Normalize" in folders,
        length=_read_length(directory, architecture, tokenizer),
        prefix=prefix,
    )
    if "Dense" not in folders:
        return spec, {}
    dense = directory / folders["Dense"]
    return dataclasses.replace(spec, **_read_dense(dense / "config.json")), open_tensors(dense)[0]


def dense_links(architecture: Architecture, spec: HeadSpec) -> list[tuple[str, Link]]:
    shapes = Blueprint.of(architecture, {"embed": spec}).shapes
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
    prompts = {"query": spec.prefix} if spec.prefix else {}
    for file, settings in {
        MODULES: modules,
        _ENCODER_SETTINGS: {"max_seq_length": spec.length or architecture.max_length, "do_lower_case": False},
        _MODEL_SETTINGS: {"prompts": prompts, "default_prompt_name": None, "similarity_fn_name": "cosine"},
        "1_Pooling/config.json": {"word_embedding_dimension": architecture.width, **flags},
    }.items():
        files.write_json(directory / file, settings)
    if tensors:
        _write_dense(directory / "2_Dense", tensors, spec.activation if spec.dense_width else "")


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
        kinds = [_kind(module["type"]) for module in modules]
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


def _kind(class_name: str) -> str:
    return class_name.rpartition(".")[2] if class_name.startswith("sentence_transformers.") else class_name


def _settings(file: Path) -> Config:
    return files.read_json(file) if file.is_file() else {}


def _read_pooling(file: Path, prefix: str) -> str:
    config = files.read_json(file)
    with blaming(file, _CURE):
        flagged = [_POOLING_FLAGS.get(key, key) for key in config if "pooling_mode_" in key and config[key]]
        modes = config.get("pooling_mode") or flagged or "mean"
        mode = modes if isinstance(modes, str) else "+".join(modes)
        if prefix:
            demand(config, include_prompt=True)
        return _POOLINGS.get(mode) or refuse("pooling_mode", mode, _POOLINGS)


def _read_query_prompt(file: Path, normalised: bool) -> str:
    config = _settings(file)
    with blaming(file, _CURE):
        prompts = config.get("prompts") or {}
        for name in ("document", "passage", "corpus", config.get("default_prompt_name")):
            if prompts.get(name):
                raise UserError(
                    f"the {name} prompt would go before documents, but only queries can have one."
                )
        demand(config, truncate_dim=None)
        if (similarity := config.get("similarity_fn_name") or "cosine") != "cosine" and not normalised:
            log.warning(f"{file} compares vectors by {similarity}; here they are compared by their cosine.")
        return str(prompts.get("query") or "")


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
        name = function.rpartition(".")[2] if function.startswith("torch.nn.") else function
        if name not in _ACTIVATIONS:
            refuse("activation_function", function, _ACTIVATIONS)
        width, bias = int(config["out_features"]), bool(config.get("bias", True))
        if width < 1:
            refuse("out_features", width)
        if activation := _ACTIVATIONS[name]:
            return {"dense_width": width, "dense_bias": bias, "activation": activation}
        return {"outputs": width, "output_bias": bias}
