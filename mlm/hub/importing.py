"""Reading a Hugging Face model, without PyTorch or transformers."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from mlm import files
from mlm.config.trust import check_trusted
from mlm.console import log
from mlm.errors import UserError, some
from mlm.hub import download
from mlm.hub.families import FAMILIES
from mlm.hub.family import Family, Link, belongs, links_of
from mlm.hub.loaded_model import LastRun, LoadedModel, usage_of
from mlm.hub.prefixes import with_known_prefixes
from mlm.hub.sentence_modules import dense_links, read_cross_encoder, read_modules
from mlm.hub.settings import Config, blaming, demand
from mlm.hub.tensors import Tensors, open_tensors
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import TOKEN_TABLE, ModelDef, Weights
from mlm.text.tokenizers import load_tokenizer

ASIDE = "mlm."
"""Begins the name of a tensor whose usual name is taken, or which has none."""

_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}
_BUFFERS = (".position_ids", ".token_type_ids", ".inv_freq")
# These describe the file that was read, and would be wrong or private in an export.
_NOT_INHERITED = re.compile(
    r"_.*|architectures|auto_map|(torch_)?dtype|transformers_version|tokenizer_class|num_labels"
)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The list of heads, and how they were trained, which an export keeps in its weight file's metadata.

    A config names one class, so one head. The list is kept with the tensors because transformers copies
    unknown config entries into every model fine-tuned from this one, where they would no longer be true.
    """

    placed: list[str]  # Heads under the family's own names, which the config describes.
    aside: dict[str, HeadSpec]  # Heads under our names.
    last_run: LastRun | None = None
    usage: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Of the placed heads.


def import_model(source: str, *, on_host: bool = False) -> LoadedModel:
    """Loads a Hugging Face directory or a hub name, and says what it holds.

    `on_host` leaves the weights as NumPy arrays, for a caller that will spread them over devices.
    """
    directory, is_whole = download.fetch(source, check_config=read_config)
    from_hub = download.is_hub_name(source)
    name = source.partition("@")[0] if from_hub else directory.resolve().name
    loaded = read_directory(directory, name, on_host=on_host)
    loaded = with_known_prefixes(loaded, f"{source} {name}")
    if not is_whole:
        loaded = dataclasses.replace(loaded, partial_copy=directory)
    if from_hub:
        loaded.origin["commit"] = directory.name
    size = sum(weight.size for weight in loaded.weights.values())
    log.info(
        f"Loaded {name}: {loaded.origin['config']['model_type']}, {size / 1e6:,.1f}M weights, "
        f"heads: {', '.join(loaded.heads) or 'none'}."
    )
    if loaded.unused:
        log.info(f"Unused, but kept for export: {some(loaded.unused)}.")
    return loaded


def read_directory(directory: Path, source: str, *, on_host: bool = False) -> LoadedModel:
    """As `import_model`, but silent. `source` is recorded as the model's origin."""
    family, config, architecture = read_config(directory / download.CONFIG)
    stored, metadata = open_tensors(directory)
    tensors = _under_usual_names(stored, family, architecture)
    if "mlm" in metadata:
        contents = _read_contents(metadata["mlm"])
    else:
        contents = Contents(_find_heads(family, config, architecture, tensors), {})
    with blaming(directory / download.CONFIG):
        layouts = {name: family.heads[name] for name in contents.placed}
        heads = {name: layout.read(config, architecture) for name, layout in layouts.items()}
    heads = {name: dataclasses.replace(spec, **contents.usage.get(name, {})) for name, spec in heads.items()}
    if "classify" in heads and not contents.last_run:  # A run's own account outranks an inherited config.
        heads["classify"] = read_cross_encoder(directory / download.CONFIG, config, heads["classify"])
    heads = _settle_copies(family, architecture, heads, tensors) | contents.aside

    check_trusted(directory, architecture, heads)
    shapes = ModelDef.of(architecture, heads).shapes
    aside = {name for name in shapes if name.startswith(tuple(f"heads.{head}." for head in contents.aside))}
    placed = {name: shapes[name] for name in shapes if name not in aside}
    links = links_of(family, architecture, layouts, placed)
    links += [(ASIDE + name, Link((name,), shapes[name])) for name in sorted(aside)]
    converted = _convert(links, tensors, directory, on_host)
    weights = {name: converted[name] for name in shapes}

    tokenizer = load_tokenizer(directory)
    with blaming(directory):
        architecture.check_vocabulary(tokenizer.size)
    if modules := read_modules(directory, architecture, tokenizer):
        spec, dense = modules  # Their files say all the rest, and users edit those.
        heads["embed"] = dataclasses.replace(spec, reading=contents.usage.get("embed", {}).get("reading", ()))
        weights |= _convert(dense_links(architecture, heads["embed"]), dense, directory, on_host)
    inherited = {key: value for key, value in config.items() if not _NOT_INHERITED.fullmatch(key)}
    return LoadedModel(
        architecture=architecture,
        heads=heads,
        weights=weights,
        tokenizer=tokenizer,
        last_run=contents.last_run,
        unused=_unused(stored, tensors, links),
        origin={"source": source, "config": inherited | {"model_type": family.model_type}},
    )


def read_config(file: Path) -> tuple[Family, Config, Architecture]:
    """Reads a `config.json`, and refuses one that no family expresses."""
    if not file.is_file():
        raise UserError(f"{file.parent} is not a model: it has no {file.name}.")
    config = files.read_json(file)
    with blaming(file):
        if any(name.startswith("AutoModel") for name in config.get("auto_map") or {}):
            raise UserError("auto_map asks for the model's own code, which is never run.")
        family = _family_of(config)
        demand(config, is_decoder=False, add_cross_attention=False, quantization_config=None, pruned_heads={})
        return family, config, family.read(config)


def _family_of(config: Config) -> Family:
    """Configs older than `model_type` are known by their class, or else by the entries that they have."""
    if not (kind := config.get("model_type")) and config.get("architectures"):
        kind = re.sub(r"(For[A-Z]|(Encoder|WithLMHead)?Model).*", "", config["architectures"][0])
        kind = {family.name: family.model_type for family in FAMILIES.values()}.get(kind, kind)
    kind = kind or ("t5" if "d_model" in config else "distilbert" if "dim" in config else "bert")
    if kind not in FAMILIES:
        raise UserError(
            f"the architecture {kind} is not supported; these are: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[kind]


def _read_contents(text: str) -> Contents:
    try:
        saved = json.loads(text)
        aside = {name: HeadSpec(**spec) for name, spec in saved["aside"].items()}
        usage = {name: usage_of(HeadSpec(outputs=0, **each)) for name, each in saved.get("usage", {}).items()}
        last_run = LastRun(**run) if (run := saved.get("last_run")) else None
        return Contents(list(saved["placed"]), aside, last_run, usage)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"the list of heads in the weight file cannot be read: {error}.") from error


def _under_usual_names(stored: Tensors, family: Family, architecture: Architecture) -> Tensors:
    """Renames tensors as a present-day file with heads has them, and drops buffers and second copies."""
    bare = _token_table_name(family, architecture).removeprefix(family.prefix) in stored
    parts = {part for layout in family.heads.values() for part in layout.parts}
    renamed = {}
    for name in stored:
        usual = name
        for old, new in (_OLD_NAMES | dict(family.other_names)).items():
            usual = re.sub(re.escape(old) + ("" if old.endswith(".") else "$"), new, usual)
        if bare and not belongs(usual, parts) and not name.startswith(ASIDE):
            usual = family.prefix + usual
        if not name.endswith(_BUFFERS):
            renamed[name] = usual
    tensors: Tensors = {}
    for name in sorted(renamed, key=lambda name: name != renamed[name]):
        if renamed[name] not in tensors:
            tensors[renamed[name]] = stored[name]
        elif _digest(tensors[renamed[name]]()) != _digest(stored[name]()):
            tensors[name] = stored[name]
    return tensors


def _token_table_name(family: Family, architecture: Architecture) -> str:
    ((name, _),) = links_of(family, architecture, {}, {TOKEN_TABLE: ()})
    return name


def _digest(tensor: np.ndarray) -> object:
    """Lets two large tensors be compared without both being in memory."""
    return tensor.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


def _find_heads(family: Family, config: Config, architecture: Architecture, tensors: Tensors) -> list[str]:
    """A head is known by a module that no other head has, or else by the class that the config names."""

    def holds(modules: set[str]) -> bool:
        return any(belongs(name, modules) for name in tensors)

    layouts = dict(family.heads)
    pooler = layouts.pop("pooler", None)
    found = []
    for name, layout in layouts.items():
        shared = set().union(*(other.parts for other in layouts.values() if other is not layout))
        named = any(str(each).endswith(layout.task) for each in config.get("architectures") or [])
        own = layout.parts - (pooler.parts if pooler else set())
        if holds(own - shared) or (named and holds(own)):
            found.append(name)
    # Tied, T5's output layer has no tensor to be known by.
    if architecture.decoder_layers and not found and config.get("tie_word_embeddings", True):
        found.append("generate")
    if pooler and holds(pooler.parts) and not any(layouts[name].dense == pooler.dense for name in found):
        found.append("pooler")
    return found


def _settle_copies(
    family: Family, architecture: Architecture, heads: dict[str, HeadSpec], tensors: Tensors
) -> dict[str, HeadSpec]:
    """Takes tied copies out of `tensors`. As in transformers, a matrix unlike the token table is not tied."""
    settled = dict(heads)
    table = tensors.get(_token_table_name(family, architecture))
    for name, spec in heads.items():
        layout = family.heads[name]
        if layout.bias_copy in tensors:
            tensors.setdefault(f"{layout.output}.bias", tensors.pop(layout.bias_copy))
        if spec.tied and table and (matrix := tensors.get(f"{layout.output}.weight")):
            if _digest(matrix()) == _digest(table()):
                del tensors[f"{layout.output}.weight"]
            else:
                settled[name] = dataclasses.replace(spec, tied=False)
    return settled


def _convert(links: list[tuple[str, Link]], tensors: Tensors, directory: Path, on_host: bool) -> Weights:
    if missing := {name: link.ours[0].split(".") for name, link in links if name not in tensors}:
        kind, head, *_ = next(iter(missing.values()))
        part = f"{head} head" if kind == "heads" else kind
        raise UserError(f"the {part} in {directory} is incomplete: the weights lack {some(missing)}.")
    weights: Weights = {}
    # A tensor is in memory twice while it is converted, so the largest go first, when little else is.
    for name, link in sorted(links, key=lambda each: -math.prod(each[1].shape)):
        tensor = _widened(tensors[name]())
        if tensor.shape != link.shape:
            raise UserError(
                f"{name} in {directory} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(link.shape)}."
            )
        if tensor.dtype != np.float32:
            raise UserError(f"{name} in {directory} is {tensor.dtype}; quantised weights are not supported.")
        weights |= jax.tree.map(np.ndarray.copy if on_host else _to_device, link.split(tensor))
        del tensor
    return weights


def _to_device(part: np.ndarray) -> jax.Array:
    return jax.device_put(part, may_alias=False).block_until_ready()


def _widened(tensor: np.ndarray) -> np.ndarray:
    return tensor.astype(np.float32) if tensor.dtype.name in ("float16", "bfloat16", "float64") else tensor


def _unused(stored: Tensors, tensors: Tensors, links: list[tuple[str, Link]]) -> dict[str, np.ndarray]:
    used = {name for name, _ in links}
    left: set[Any] = {read for name, read in tensors.items() if name not in used}
    return {
        name.removeprefix(ASIDE): np.array(_widened(read())) for name, read in stored.items() if read in left
    }
