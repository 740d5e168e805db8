"""Refuses impossible settings. `Architecture` and the tokenizers check their own numbers."""

import importlib.util
import math

from mlm.config.defaults import BUDGETS, FURTHER_LOSSES, Config, flatten
from mlm.errors import UserError, suggest
from mlm.models.architecture import CHOICES
from mlm.plugins import SHIPPED, find_plugin
from mlm.text.readers.plain import LAYOUTS
from mlm.text.tokenizers import KINDS

PRECISIONS = ("auto", "float32", "bfloat16", "float16")

_LARGEST = 2**31 - 1  # Seeds, steps and row numbers travel as 32-bit integers.
_RANGES = {
    (0, 1): (
        *(f"masking.{x}" for x in ("rate", "final_rate", "valid_rate", "span_stop")),
        *("masking.mask_share", "masking.random_share", "data.sentences", "data.final_share"),
        *(f"distil.{x}" for x in ("final_share", "depth_share", "width_share", "swap_rate")),
        *(f"train.{x}" for x in ("layer_decay", "long_share", "warmup", "decay")),
        *("generator.width_share", "generator.depth_share"),
    ),
    (0, 0.999999): ("optimizer.beta1", "optimizer.beta2", "optimizer.momentum"),
    (0, 10): ("data.alpha", "optimizer.weight_decay"),
    (0, 1_000): ("model.decoder_layers", "log.profile"),
    (0, 1_000_000): (
        *(f"loss.{x}" for x in (*FURTHER_LOSSES, "detection", "z")),
        *(f"distil.{x}" for x in ("soft", "hard", "prediction", "cosine", "hidden", "attention")),
    ),
    (0, _LARGEST): ("seed", "hosts.index"),
    (0.01, 100): ("start.gain", "train.embedding_rate_factor"),
    (1, 2): ("data.version",),
    (1, 100): ("optimizer.iterations",),
    (1, 1_000): ("masking.longest_span", "masking.mean_span", "distil.swap_candidates", "model.layers"),
    (1, 1_024): ("train.long_factor", "model.heads"),
    (1, 1 << 16): ("model.width",),
    (1, 1_000_000): ("distil.swap_rounds",),
    (1, 1 << 20): ("task.stride", "task.question_length", "train.batch"),
    (1, 1 << 28): ("data.valid_tokens",),
    (1, _LARGEST): ("train.steps",),
    (2, 20): ("task.folds",),
    (2, 1_024): ("task.target_length",),
    (8, 1 << 20): ("data.length",),
}
_BETWEEN = {key: limits for limits, keys in _RANGES.items() for key in keys}
_POSITIVE = (
    *(f"train.{name}" for name in (*BUDGETS, "micro_batch", "learning_rate")),
    *("masking.rate", "masking.final_rate", "masking.valid_rate"),
    *("generator.width_share", "generator.depth_share"),
    *("loss.detection", "optimizer.epsilon", "tokenizer.size", "log.every"),
    *("task.scale", "train.layer_decay", "mesh.shards", "mesh.tensor", "hosts.count", "hosts.timeout"),
    *("checkpoint.every", "checkpoint.minutes", "checkpoint.keep"),
    *("distil.temperature", "distil.depth_share", "distil.width_share"),
)
_CHOICES = {
    "masking.unit": ("token", "word", "span"),
    "generator.embeddings": ("shared", "disentangled"),
    "train.decay_shape": (*SHIPPED["train.decay_shape"], "inverse_sqrt"),
    "optimizer.kind": (*SHIPPED["optimizer.kind"], "auto"),
    "compute.precision": PRECISIONS,
    "data.label_kind": ("auto", "single", "multiple", "number"),
    "task.pooling": ("auto", "first", "mean", "max"),
    "hosts.detect": ("", "slurm", "tpu"),
    "compute.attention": ("auto", "plain", "fused"),
    "data.documents": ("auto", *LAYOUTS),
    "tokenizer.kind": KINDS,
    **{f"model.{name}": choices for name, choices in CHOICES.items()},
}


def check(config: Config) -> None:
    """Refuses values that are out of range or contradict each other. It imports nothing."""
    values = {key: value for key, value in flatten(config).items() if value is not None}
    for key, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{key}={value} must be a finite number.")
        if key in _POSITIVE and value <= 0:
            raise UserError(f"{key}={value} must be above 0.")
        if key in _BETWEEN and not _BETWEEN[key][0] <= value <= _BETWEEN[key][1]:
            raise UserError(f"{key}={value} must be between {_BETWEEN[key][0]:,} and {_BETWEEN[key][1]:,}.")
        if key in _CHOICES and value not in _CHOICES[key] and not (key in SHIPPED and ":" in value):
            raise UserError(f"{key}={value} is not known; {suggest(value, _CHOICES[key])}")

    budgets = [f"train.{name}={config.train[name]}" for name in BUDGETS if config.train[name] is not None]
    if len(budgets) > 1:
        raise UserError(f"{' and '.join(budgets)} are each a whole budget; set only one.")
    if config.optimizer.clip < 0:
        raise UserError(f"optimizer.clip={config.optimizer.clip} must be above 0, or 0 for no clipping.")
    masked, random = config.masking.mask_share, config.masking.random_share
    if masked + random > 1 + 1e-9:
        raise UserError(
            f"masking.mask_share={masked} and masking.random_share={random} add up to more than 1; lower one."
        )
    if config.init and config.tokenizer.path:
        raise UserError(
            f"init={config.init} brings the tokenizer that its weights were trained with; drop "
            "tokenizer.path, or extend the vocabulary with tokenizer.add_words."
        )
    if config.teacher and (config.tokenizer.path or config.tokenizer.add_words):
        raise UserError(
            f"a student reads the same ids as teacher={config.teacher}; drop tokenizer.path and "
            "tokenizer.add_words."
        )
    if config.train.freeze_body and not config.init:
        raise UserError("train.freeze_body would keep a random encoder; name a trained one with init.")
    if config.data.valid and not config.data.train:
        raise UserError(f"data.valid={config.data.valid} is set but data.train is not; name both.")


def check_plugins(config: Config) -> None:
    """Imports what the settings name as code. `check` must not: it also sees a stored model's settings."""
    named = [(key, flatten(config)[key]) for key in ("model.block", "optimizer.kind", "train.decay_shape")]
    for key, name in [*named, *(("callbacks", name) for name in callback_names(config))]:
        if name not in _CHOICES.get(key, ()) and not callable(find_plugin(key, name)):
            raise UserError(f"{key}={name} must name a function or a class.")
        if name in SHIPPED["callbacks"] and not getattr(importlib.util.find_spec(name), "origin", None):
            raise UserError(f"callbacks={name} needs a package that is missing; run `pip install {name}`.")


def callback_names(config: Config) -> list[str]:
    """Lists the callbacks. The trackers come last, so that they log what the others return."""
    return sorted(config.callbacks.replace(",", " ").split(), key=lambda name: name in SHIPPED["callbacks"])
