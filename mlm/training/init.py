"""The model that a run starts from: a new one, or the one that `init` names."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlm.config import (
    T5_BLOCK,
    Config,
    architecture_of,
    check_lengths,
    default_config,
    flatten,
    longest_row,
    resolve,
)
from mlm.console import log
from mlm.distillation.student import SHAPE
from mlm.errors import UserError
from mlm.hub.download import is_hub_name
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef, Weights, followed_tables
from mlm.objectives import find_objective
from mlm.objectives.dataset import DataSource
from mlm.runtime.mesh import Mesh
from mlm.text.digests import digest_of
from mlm.text.tokenizers import Tokenizer
from mlm.text.tokenizers.word_list import read_words
from mlm.training.sizing import with_size

if TYPE_CHECKING:
    from mlm.training.experiment import Maker

_ADJUSTABLE = ("dropout", "attention_dropout")


class Start(NamedTuple):
    config: Config  # Resolved.
    model: LoadedModel
    init: dict[str, Any]  # What a resumed run needs to know of `init`, and the seed that followed from it.


def starting_model(config: Config, maker: "Maker", source: DataSource, mesh: Mesh) -> Start:
    """Loads `init` or makes a student; or else trains a tokenizer, for a new model without weights."""
    mesh = mesh.laid_out(0, config.mesh.shards, config.mesh.tensor)
    if loaded := maker.load_start(config):
        config = resolve(config, loaded.architecture, loaded.pretraining_tokens)
        init = _identify(config, loaded) if config.init else {}
        config.seed = init.get("seed", config.seed)
        return Start(config, adapt(loaded, config), init)
    config = resolve(with_size(config, source, mesh))
    source.check_batch(config, mesh)  # Before a tokenizer takes minutes to train.
    words = added_words(config)
    tokenizer = find_objective(config.objective).fit_tokenizer(source.tokenizer(config))
    tokenizer = tokenizer.with_words(words) if words else tokenizer
    architecture = architecture_of(config, tokenizer.size, tokenizer.special.pad)
    return Start(
        config, LoadedModel(architecture=architecture, heads={}, weights={}, tokenizer=tokenizer), {}
    )


def adapt(loaded: LoadedModel, config: Config) -> LoadedModel:
    """Fits a pretrained model to a resolved config: its dropout, its length and its added words."""
    architecture = loaded.architecture
    _warn_of_unused_settings(config, architecture)
    check_lengths(config, architecture)
    changes: dict[str, Any] = {n: config.model[n] for n in _ADJUSTABLE if config.model[n] is not None}
    changes["max_length"] = max(architecture.max_length, longest_row(config))
    loaded = dataclasses.replace(loaded, architecture=dataclasses.replace(architecture, **changes))
    words = added_words(config)
    return grow_vocabulary(loaded, words) if words else loaded


def _identify(config: Config, init: LoadedModel) -> dict[str, Any]:
    seed, on_hub = config.seed, is_hub_name(config.init)
    if init.last_run and config.data.version > 1:  # It was trained here, perhaps with the same seed and data.
        seed = int(digest_of([seed, init.fingerprint]), 16) % 2**31
    commit = init.origin.get("commit") if on_hub else None
    return {"fingerprint": init.fingerprint, "seed": seed, "on_hub": on_hub, "hub_commit": commit}


def _warn_of_unused_settings(config: Config, architecture: Architecture) -> None:
    plain = flatten(default_config())
    defaults = plain | (flatten(T5_BLOCK, "model.") if architecture.decoder_layers else {})
    own = flatten(vars(architecture), "model.")
    adjustable = {"tokenizer.add_words", *(f"model.{name}" for name in _ADJUSTABLE)}
    if not config.init:  # It is a new student.
        adjustable |= {"size", *(f"model.{name}" for name in SHAPE)}
    unused = [
        f"{key}={value}"
        for key, value in flatten(config).items()
        if key.startswith(("size", "model.", "tokenizer."))
        and key not in adjustable
        and value not in (defaults[key], plain[key], own.get(key))
    ]
    if unused:
        source = f"init={config.init}" if config.init else f"teacher={config.teacher}"
        log.warning(f"architecture and tokenizer follow {source}; not used: {', '.join(unused)}.")


def describe_start(config: Config, start: LoadedModel, heads: dict[str, HeadSpec]) -> str:
    """Says which parts of `init` go on, which are new, and which are only carried."""
    had, trained = start.heads.keys(), heads.keys()
    parts = {
        "continuing": ["encoder", *sorted(had & trained)],
        "new": sorted(trained - had),
        "kept for export but not trained": sorted(had - trained),
    }
    listed = "; ".join(f"{what}: {', '.join(names)}" for what, names in parts.items() if names)
    return f"From {config.init}, {listed}."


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
    known = {name: given[name] for name in shapes if name in given}
    if lacking := {name: mesh.sharding(name, shape) for name, shape in shapes.items() if name not in known}:
        known |= model_def.initialise(jax.random.key(seed), lacking)
    # A weakly typed weight would change its type in the first step, which would then compile again.
    known = {name: x.astype(np.float32, copy=False) for name, x in known.items()}
    weights = mesh.place(known)
    for table, leader in followed_tables(shapes).items():
        if leader not in pretrained:
            weights[leader] = jnp.copy(weights[table])
    return weights
