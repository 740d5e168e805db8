"""The model that a run starts from: a new one, or the one that `init` names."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlm.config import T5_BLOCK, Config, check_lengths, default_config, flatten, is_task, longest_row
from mlm.config.sizes import continuing_rate
from mlm.console import log
from mlm.distillation.student import SHAPE
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef, Weights, followed_tables
from mlm.runtime.mesh import Mesh
from mlm.text.digests import digest_of
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.word_list import read_words

_ADJUSTABLE = ("dropout", "attention_dropout")
_RASH_FACTOR = 20  # Times the default rate.


def adapt(loaded: LoadedModel, config: Config) -> LoadedModel:
    """Fits a pretrained model to a resolved config: its dropout, its length and its added words."""
    architecture = loaded.architecture
    _warn_of_unused_settings(config, has_decoder=architecture.decoder_layers > 0)
    check_lengths(config, architecture)
    rate, usual = config.train.learning_rate, continuing_rate(config, architecture)
    if config.init and not is_task(config) and rate > _RASH_FACTOR * usual:
        log.warning(
            f"train.learning_rate={rate:g} may undo what {config.init} has learnt; {usual:g} is usual."
        )
    changes: dict[str, Any] = {n: config.model[n] for n in _ADJUSTABLE if config.model[n] is not None}
    changes["max_length"] = max(architecture.max_length, longest_row(config))
    loaded = dataclasses.replace(loaded, architecture=dataclasses.replace(architecture, **changes))
    words = added_words(config)
    return grow_vocabulary(loaded, words) if words else loaded


def seed_after(config: Config, init: LoadedModel) -> int:
    """The seed of a run from `init`. If that was trained here, it may have had the same `seed` and data."""
    if not init.last_run or config.data.version == 1:
        return config.seed
    return int(digest_of([config.seed, init.fingerprint]), 16) % 2**31


def _warn_of_unused_settings(config: Config, *, has_decoder: bool) -> None:
    plain = flatten(default_config())
    defaults = plain | (flatten(T5_BLOCK, "model.") if has_decoder else {})
    adjustable = {"tokenizer.add_words", *(f"model.{name}" for name in _ADJUSTABLE)}
    if not config.init:  # It is a new student.
        adjustable |= {"size", *(f"model.{name}" for name in SHAPE)}
    unused = [
        f"{key}={value}"
        for key, value in flatten(config).items()
        if key.startswith(("size", "model.", "tokenizer."))
        and key not in adjustable
        and value not in (defaults[key], plain[key])
    ]
    if unused:
        source = f"init={config.init}" if config.init else f"teacher={config.teacher}"
        log.warning(f"architecture and tokenizer follow {source}; not used: {', '.join(unused)}.")


def check_heads(config: Config, wanted: dict[str, HeadSpec], heads: dict[str, HeadSpec]) -> None:
    """`heads` are the `wanted` ones, with those that `init` has in their place."""
    for head in heads.values():
        if head.kind in ("mask_decoder", "generator") and 0 < head.positions < longest_row(config):
            raise UserError(
                f"rows of {longest_row(config)} are beyond the {head.positions} positions of the mask "
                "decoder; lower data.length or train.long_factor."
            )
    for name in ("generator", "replaced"):
        ours, theirs = (vars(each[name]) if name in each else {} for each in (wanted, heads))
        if at_odds := [f"{key}={value}" for key, value in theirs.items() if ours[key] != value]:
            log.warning(f"the {name} head follows init={config.init}, not the config: {', '.join(at_odds)}.")


def forget_head(loaded: LoadedModel, head: str) -> None:
    loaded.heads.pop(head, None)
    for name in [name for name in loaded.weights if name.startswith(f"heads.{head}.")]:
        del loaded.weights[name]


def added_words(config: Config) -> list[str]:
    return read_words(config.tokenizer.add_words)


def grow_vocabulary(loaded: LoadedModel, words: list[str]) -> LoadedModel:
    """Gives each word an id and, in every table over the vocabulary, the mean row of its former pieces.

    Its logit is then the mean of theirs, so a new word starts near them and cannot swamp predictions.
    """
    old, new = loaded.tokenizer, loaded.tokenizer.with_words(words)
    log.info(f"Added {new.size - old.size:,} of {len(words):,} words; any others were one token already.")
    pieces = [_former_pieces(old, new, token) for token in range(old.size, new.size)]
    rows = loaded.architecture.vocab_size
    vocab_size = max(rows, new.size)
    heads = {name: head for name, head in loaded.heads.items() if head.outputs == rows and not head.labels}
    tables = {
        TOKEN_TABLE,
        f"heads.generator.{TOKEN_TABLE}",
        *(f"heads.{name}.{leaf}" for name in heads for leaf in ("bias", "output.embedding")),
    }

    def grown(array: jax.Array) -> Any:
        table = np.pad(array, [(0, vocab_size - rows)] + [(0, 0)] * (array.ndim - 1))
        for token, former in enumerate(pieces, old.size):
            table[token] = table[former].mean(axis=0)
        return table

    return dataclasses.replace(
        loaded,
        tokenizer=new,
        architecture=dataclasses.replace(loaded.architecture, vocab_size=vocab_size),
        heads=loaded.heads | {n: dataclasses.replace(h, outputs=vocab_size) for n, h in heads.items()},
        weights={name: grown(array) if name in tables else array for name, array in loaded.weights.items()},
    )


def _former_pieces(old: Tokenizer, new: Tokenizer, token: int) -> list[int]:
    if not (pieces := old.encode(new.surface(token)).ids):
        raise UserError(f"tokenizer.add_words: {new.surface(token)!r} has no character the tokenizer keeps.")
    return pieces


def first_weights(
    model_def: ModelDef, seed: int, head_start: Weights, pretrained: Weights, mesh: Mesh
) -> Weights:
    """Pretrained weights where there are any, else the objective's head start, else random ones."""
    given, shapes = head_start | pretrained, model_def.shapes
    # A weakly typed head start would change its type in the first step, which would then compile again.
    known = {name: given[name].astype(np.float32, copy=False) for name in shapes if name in given}
    if lacking := {name: mesh.sharding(name, shape) for name, shape in shapes.items() if name not in known}:
        known |= model_def.initialise(jax.random.key(seed), lacking)
    weights = mesh.place(known)
    for table, leader in followed_tables(shapes).items():
        if leader not in pretrained:
            weights[leader] = jnp.copy(weights[table])
    return weights
