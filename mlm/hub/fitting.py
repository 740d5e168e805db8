"""Finding the family and config that express a model exactly: by writing a config and reading it back."""

import dataclasses
from typing import Any

from mlm.errors import UserError
from mlm.hub.families import FAMILIES
from mlm.hub.family import Family, numbered_labels
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.settings import Config, Setting, write_options
from mlm.models.architecture import USAGE, Architecture, HeadSpec

Described = Architecture | HeadSpec

FINE_TUNED = ("classify", "tag", "answer")
_TASK_HEADS = ("generate", *FINE_TUNED, "replaced")


@dataclasses.dataclass(frozen=True)
class Fit:
    """How close one family comes to a model."""

    family: Family
    config: Config
    task: str  # How the name of the transformers class ends.
    heads: list[str]  # Those that `config` describes, the class's own first.
    at_odds: list[str]


def choose_family(loaded: LoadedModel) -> Fit:
    """The closest family, which must fit exactly."""
    closest = closest_family(loaded)
    if closest.at_odds:
        raise UserError(
            f"no transformers model has this architecture. The closest, {closest.family.model_type}, differs "
            f"in {'; '.join(closest.at_odds)}."
        )
    return closest


def closest_family(loaded: LoadedModel) -> Fit:
    """The model's own family if it has one and still fits, or else the first that differs least."""
    own = loaded.origin.get("config", {}).get("model_type")
    fits = [_fit(loaded, FAMILIES[name]) for name in sorted(FAMILIES, key=lambda name: name != own)]
    return min(fits, key=lambda fit: (len(fit.at_odds), main_head(loaded) not in fit.heads))


def _fit(loaded: LoadedModel, family: Family) -> Fit:
    architecture, inherited = loaded.architecture, loaded.origin.get("config", {})
    if inherited.get("model_type") != family.model_type:
        inherited = {}
    base = inherited | _token_ids(loaded)
    pooling = family.heads["classify"].options["pooling"] if "classify" in family.heads else None
    if "duplicates" in loaded.heads and isinstance(pooling, Setting):
        # Each token knows whether it has a copy, and [CLS] has not learnt to gather that.
        base = {**pooling.write("mean", architecture), **base}
    written = {"model_type": family.model_type, "dtype": "float32", **family.constants}
    written |= write_options(family.options, architecture, architecture)
    try:
        at_odds = differences(architecture, family.read(base | written), "model.")
    except UserError as error:  # It is still ranked, by what is at odds whatever the config says.
        fixed = {name: value for name, value in family.options.items() if isinstance(value, bool | int | str)}
        at_odds = [*differences(architecture, fixed, "model."), str(error).rstrip(".")]
    # RoBERTa's positions follow from this id, and transformers would skip every token that has it.
    if (pad := (base | written)["pad_token_id"]) not in (base["pad_token_id"], inherited.get("pad_token_id")):
        at_odds.append(f"the padding id, {base['pad_token_id']} (it needs {pad})")

    main, heads = main_head(loaded), []
    for name in sorted(loaded.heads, key=lambda name: (name != main, name not in _TASK_HEADS, name)):
        spec, problems = loaded.heads[name], [f"having no {name} head"]
        if layout := family.heads.get(name):
            entries = write_options(layout.options, spec, architecture) | written
            problems = differences(spec, layout.read(base | entries, architecture), f"the {name} head's ")
            if not problems:
                written = entries
                heads.append(name)
        # Only ELECTRA has a class for detection, and T5 has none for tasks: there the head is set aside.
        if name == main != "replaced" and (layout or name not in FINE_TUNED):
            at_odds += problems
    task = family.heads[main].task if main in heads else family.headless_task(architecture)
    return Fit(family, base | written | {"architectures": [family.name + task]}, task, heads, at_odds)


def main_head(loaded: LoadedModel) -> str:
    """The head that picks the transformers class. After a run, an imported task head is out of date."""
    order = [*_TASK_HEADS, "masked_lm", "next_sentence"]
    return next((name for name in order if name in loaded.current_heads), "")


def _token_ids(loaded: LoadedModel) -> dict[str, int | None]:
    special = loaded.tokenizer.special
    pad, start, end = special.pad, special.start, special.end
    ids = {"pad": pad, "bos": start, "cls": start, "eos": end, "sep": end}
    if loaded.architecture.decoder_layers:
        ids["decoder_start"] = pad
    return {f"{role}_token_id": token_id for role, token_id in ids.items()}


def differences(wanted: Described, got: Described | dict[str, Any], label: str = "") -> list[str]:
    """The options in which two architectures or heads differ, of those that bear on their outputs."""
    found = got if isinstance(got, dict) else _effective(got)
    return [
        f"{label}{name}={value} (it has {found[name]})"
        for name, value in _effective(wanted).items()
        if found.get(name, value) != value
    ]


def _effective(options: Described) -> dict[str, Any]:
    """Leaves out each option that has no effect beside the others."""
    if isinstance(options, HeadSpec):
        if options.labels == numbered_labels(len(options.labels)):
            options = dataclasses.replace(options, labels=())
        matters = {
            "dense_bias activation": options.dense_width,
            "tied output_bias": options.outputs,
            " ".join(USAGE): False,
        }
    else:
        if options.global_every == 1:
            options = dataclasses.replace(options, window=0)
        positions = options.relative_positions
        matters = {
            "dropout attention_dropout init_std init_by_fan_in": False,
            "position_offset": options.learned_positions,
            "rotary_base": positions == "rotary",
            "local_rotary_base": positions == "rotary" and options.window,
            "global_every": options.window,
            "relative_buckets relative_distance": positions in ("buckets", "disentangled"),
            "relative_norm relative_shares_projections": positions == "disentangled",
            "key_bias": options.attention_bias,
            "norm_bias": options.norm == "layer",
            "convolution_activation": options.convolution_width,
        }
    idle = {name for names, effect in matters.items() if not effect for name in names.split()}
    return {name: value for name, value in vars(options).items() if name not in idle}
