"""Writing a model that transformers loads as it is."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.card import model_card
from mlm.hub.download import CONFIG
from mlm.hub.family import Link, belongs, links_of
from mlm.hub.fitting import FINE_TUNED, Fit, choose_family, differences, main_head
from mlm.hub.importing import ASIDE, Contents, read_directory
from mlm.hub.loaded_model import LoadedModel, usage_of
from mlm.hub.pooled_head import with_family_head
from mlm.hub.sentence_modules import with_activation, write_modules
from mlm.hub.tensors import SAFETENSORS
from mlm.text.tokenizers import Tokenizer

_PROBES = ("Plain words, CAPITALS and 3.14!", "  naïve cafe\u0301\tStraße\n", "中文 한국어 हिन्दी 👍🏽")


def export_hf(loaded: LoadedModel, out: Path) -> None:
    """Writes weights, config, tokenizer and model card. `out` appears only once they have been read back."""
    loaded = with_family_head(loaded)
    fit, architecture = choose_family(loaded), loaded.architecture
    config = with_activation(fit.config, loaded.heads["classify"] if "classify" in fit.heads else None)
    with new_directory(out) as draft:
        files.write_json(draft / CONFIG, dict(sorted(config.items())))
        _write_weights(loaded, fit, draft / SAFETENSORS, out)
        if "embed" in loaded.current_heads:
            write_modules(draft, architecture, loaded.heads["embed"], loaded.weights)
        loaded.tokenizer.export(
            draft, max_length=architecture.max_length, token_types=architecture.token_types > 1
        )
        (draft / "README.md").write_text(model_card(loaded, fit, out.resolve().name), encoding="utf-8")
        if changed := _changes(loaded, read_directory(draft, out.name, on_host=True)):
            raise UserError(f"{out} was not written, as it would not load back the same: {changed[0]}.")
    log.info(f"Wrote {out}, a {fit.family.name}{fit.task}; it loads back the same.")
    if (head := main_head(loaded)) in FINE_TUNED and head not in fit.heads:
        log.warning(f"transformers will load it without the {head} head, which only mlm reads.")


@contextlib.contextmanager
def new_directory(out: Path) -> Iterator[Path]:
    """Yields an empty directory, which becomes `out` only if the block succeeds."""
    with files.writing(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{out} already exists and is not an empty directory; choose another --out.")
    with files.atomically(out if files.is_remote(out) else out.resolve()) as draft:
        draft.mkdir()
        yield draft


def behaviour(tokenizer: Tokenizer) -> object:
    """What an export must keep of a tokenizer: its special ids, and how it splits some awkward texts."""
    ids = [tokenizer.encode(text).ids for text in _PROBES]
    return tokenizer.size, tokenizer.special, tokenizer.separators, ids


def _write_weights(loaded: LoadedModel, fit: Fit, file: Path, out: Path) -> None:
    tensors, contents = _arrange(loaded, fit)
    metadata = {"format": "pt", "mlm": json.dumps(dataclasses.asdict(contents))}
    try:
        safetensors.numpy.save_file(tensors, file, metadata=metadata)
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {out}: {error}.") from error
    shutil.copymode(file.with_name(CONFIG), file)  # safetensors makes a file that only its owner can read.


def _arrange(loaded: LoadedModel, fit: Fit) -> tuple[dict[str, np.ndarray], Contents]:
    """Every tensor under the name that transformers expects, or set aside where there is no such place."""
    family, weights = fit.family, loaded.weights

    def shapes(*beginnings: str) -> dict[str, tuple[int, ...]]:
        return {name: weights[name].shape for name in weights if name.startswith(beginnings)}

    def convert(heads: list[str], *beginnings: str) -> dict[str, np.ndarray]:
        layouts = {head: family.heads[head] for head in heads}
        links = links_of(family, loaded.architecture, layouts, shapes(*beginnings))
        return {name: link.join(weights) for name, link in links}

    tensors, placed = convert([], "encoder.", "decoder."), []
    for head in fit.heads:
        own, layout = convert([head], f"heads.{head}."), family.heads[head]
        if layout.bias_copy:
            own[layout.bias_copy] = own[f"{layout.output}.bias"]
        # Heads that share a module in transformers may have been trained apart here.
        if all(np.array_equal(own[name], tensors[name]) for name in own.keys() & tensors.keys()):
            tensors |= own
            placed.append(head)
    if fit.task == "Model" and set(placed) <= {"pooler"}:
        tensors = {name.removeprefix(family.prefix): tensor for name, tensor in tensors.items()}

    elsewhere = {*placed, *{"embed"}.intersection(loaded.current_heads)}
    aside = {head: spec for head, spec in loaded.heads.items() if head not in elsewhere}
    for name, shape in shapes(*(f"heads.{head}." for head in aside)).items():
        tensors[ASIDE + name] = Link((name,), shape).join(weights)
    # Transformers would load a stray tensor into a module of that name, whatever its size.
    taken = {part for head in placed for part in family.heads[head].parts}
    for name, tensor in loaded.unused.items():
        clashes = name in tensors or family.prefix + name in tensors or belongs(name, taken)
        tensors[ASIDE + name if clashes else name] = np.asarray(tensor, order="C")
    usage = {head: usage_of(loaded.heads[head]) for head in placed}
    if "embed" in elsewhere:
        usage["embed"] = usage_of(loaded.heads["embed"])
    return tensors, Contents(placed, aside, loaded.last_run, usage)


def _changes(before: LoadedModel, after: LoadedModel) -> list[str]:
    changed = differences(before.architecture, after.architecture)
    for head in sorted(before.heads.keys() | after.heads.keys()):
        if head in before.heads and head in after.heads:
            changed += differences(before.heads[head], after.heads[head], f"the {head} head's ")
        else:
            changed.append(f"the {head} head differs")
    for old, new in ((before.weights, after.weights), (before.unused, after.unused)):
        for name in sorted(old.keys() | new.keys()):
            if name not in old or name not in new or not np.array_equal(old[name], new[name], equal_nan=True):
                changed.append(f"{name} differs")
    if behaviour(before.tokenizer) != behaviour(after.tokenizer):
        changed.append("the tokenizer gives other ids")
    return changed
