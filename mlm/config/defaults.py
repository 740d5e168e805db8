"""Every setting and its default, and the blocks that recipes share. `resolve` fills in what is None."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

from mlm.models.architecture import Architecture

Config: TypeAlias = ConfigDict

BUDGETS = ("steps", "tokens", "minutes", "epochs")
FURTHER_LOSSES = ("next_sentence", "span_boundary", "duplicates")
"""Those that `masked_lm` can add to its own."""
TEACHERS_OBJECTIVE = "teacher"
"""As `objective`, it stands for the task that the teacher was fine-tuned on, or else for `masked_lm`."""
TASK_LENGTHS = {
    "classify": 512,
    "tag": 512,
    "answer": 384,
    "text_to_text": 512,
    "embed": 256,
    "embed_adapt": 256,
    "clip_text": 64,
}
"""The most tokens of an example that each shipped task reads at once by default."""
BERT_BLOCK = {
    "norm_place": "post",
    "norm_bias": True,
    "norm_epsilon": 1e-12,
    "learned_positions": True,
    "relative_positions": "none",
    "attention_bias": True,
    "gated": False,
    "ffn_bias": True,
    "dropout": 0.1,
    "attention_dropout": 0.1,
}
"""Devlin et al. 2019, without its token types."""

DEBERTA_BLOCK = BERT_BLOCK | {
    "norm_epsilon": 1e-7,
    "learned_positions": False,
    "relative_positions": "disentangled",
    "relative_buckets": 256,
    "relative_distance": 512,
    "relative_norm": True,
    "relative_shares_projections": True,
}
"""He et al. 2021, as v2 and v3 have it."""

T5_BLOCK = {
    "decoder": True,
    "embedding_norm": False,
    "relative_positions": "buckets",
    "relative_buckets": 32,
    "relative_distance": 128,
    "scale_attention": False,
    "norm": "rms",
    "norm_epsilon": 1e-6,
    "activation": "gelu_tanh",
    "tied_output": False,
    "init_by_fan_in": True,
}
"""Raffel et al. 2020, as v1.1 has it."""

INFORMED_START = {"token_vectors": True, "gain": 3.0, "local_attention": True}
"""Embeddings from co-occurrence counts, and attention that begins on the neighbouring tokens."""


def default_config(size: str = "") -> Config:
    """A locked config, so that a mistyped key is an error. With no `size`, it is `base` or `auto`."""
    settings = {
        "name": "mlm",
        "size": size,
        "seed": 0,
        "init": "",
        "teacher": "",
        "objective": "masked_lm",
        "callbacks": "",
        "trust_code": False,
        "data": {
            "train": "",
            "valid": "",
            "valid_tokens": 50_000,
            "column": "",
            "pair_column": "",
            "label_column": "",
            "negative_column": "",
            "label_kind": "auto",
            "labels": "",
            "documents": "auto",
            "encoding": "utf-8",
            "length": placeholder(int),
            "sentences": 0.0,
            "alpha": placeholder(float),
            "weights": "",
            "final_weights": "",
            "final_share": 0.2,
            "version": 2,
        },
        "tokenizer": {
            "path": "",
            "kind": "sentencepiece",
            "size": placeholder(int),
            "lowercase": False,
            "strip_accents": False,
            "add_words": "",
        },
        "masking": {
            "unit": "token",
            "rate": 0.15,
            "final_rate": placeholder(float),
            "valid_rate": placeholder(float),
            "mask_share": 0.8,
            "random_share": 0.1,
            "random_by_frequency": False,
            "span_stop": 0.2,
            "longest_span": 10,
            "mean_span": 3.0,
        },
        "loss": dict.fromkeys(FURTHER_LOSSES, 0.0) | {"detection": 50.0, "z": 1e-4},
        "distil": {
            "soft": 1.0,
            "hard": 1.0,
            "prediction": 0.0,
            "cosine": 0.0,
            "hidden": 0.0,
            "attention": 0.0,
            "temperature": 2.0,
            "soft_everywhere": True,
            "final_share": 0.0,
            "depth_share": 0.5,
            "width_share": 1.0,
            "swap_rate": 0.0,
            "swap_candidates": 15,
            "swap_rounds": 30,
        },
        "model": _model_settings(),
        "start": {"token_vectors": False, "gain": 1.0, "local_attention": False, "random": False},
        "heads": {"mask_decoder": False, "detector_sees_first": False},
        "generator": {"width_share": placeholder(float), "depth_share": 1.0, "embeddings": "shared"},
        "task": {
            "stride": placeholder(int),
            "question_length": 64,
            "target_length": 128,
            "prefix": placeholder(str),
            "document_prefix": placeholder(str),
            "pooling": "auto",
            "few_shot": placeholder(bool),
            "folds": 5,
            "scale": 20.0,
            "sizes": "",
            "templates": "",
        },
        "train": {
            "steps": placeholder(int),
            "tokens": placeholder(int),
            "minutes": placeholder(float),
            "epochs": placeholder(float),
            "batch": placeholder(int),
            "micro_batch": placeholder(int),
            "learning_rate": placeholder(float),
            "warmup": 0.06,
            "decay": FieldReference(1.0),  # It keeps its type if a config leaves it open.
            "decay_shape": "linear",
            "long_share": 0.0,
            "long_factor": 8,
            "layer_decay": 1.0,
            "embedding_rate_factor": 1.0,
            "freeze_body": False,
        },
        "optimizer": {
            "kind": "adamw",
            "beta1": 0.9,
            "beta2": 0.98,
            "epsilon": 1e-6,
            "momentum": 0.85,
            "iterations": 5,
            "weight_decay": 0.01,
            "clip": 1.0,
        },
        "compute": {"precision": "auto", "attention": "auto", "scan": False, "remat": False},
        "mesh": {"shards": placeholder(int), "tensor": placeholder(int)},
        "hosts": {
            "detect": "",
            "coordinator": "",
            "count": placeholder(int),
            "index": placeholder(int),
            "timeout": 120,
        },
        "checkpoint": {"every": placeholder(int), "minutes": 15.0, "keep": 2, "keep_best": True},
        "log": {"every": placeholder(int), "profile": 0},
    }
    return Config(settings).lock()


def inherits_shape(config: Config) -> bool:
    """Whether the architecture and the tokenizer come from another model, and not from the settings."""
    return bool(config.init or config.teacher)


def _model_settings() -> dict[str, Any]:
    settings = {
        field.name: placeholder(int) if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(Architecture)
    }
    unset = {name: placeholder(float) for name in ("dropout", "attention_dropout", "init_std")}
    return (
        settings
        | unset
        | {
            "attention_bias": FieldReference(False),  # As `train.decay`, a config may leave it open.
            "tied_output": True,
            "offset_by_padding": False,
            "decoder": False,
            "decoder_layers": placeholder(int),
        }
    )


def flatten(settings: Config | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> flatten({"seed": 0, "train": {"batch": 8}})
    {'seed': 0, 'train.batch': 8}
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Config | Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
