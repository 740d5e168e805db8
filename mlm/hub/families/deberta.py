"""DeBERTa: v1, and v2, whose layout v3 shares."""

import dataclasses

from mlm.hub.families import bert
from mlm.hub.family import Family, within
from mlm.hub.settings import ACTIVATIONS, Config, Setting, demand, entry, refuse
from mlm.models.architecture import Architecture

_TERMS = ["c2p", "p2c"]


def _listed(config: Config, key: str) -> list[str]:
    value = config.get(key) or []
    return sorted(map(str.strip, value.lower().split("|")) if isinstance(value, str) else value)


def _read_positions(config: Config) -> str:
    relative = config.get("relative_attention", False)
    # The number of terms sets the scale of attention, even where they are switched off.
    if _listed(config, "pos_att_type") != (_TERMS if relative else []):
        refuse("pos_att_type", config.get("pos_att_type"))
    return "disentangled" if relative else "none"


def _write_positions(kind: str, _: Architecture) -> Config:
    relative = kind == "disentangled"
    return {"relative_attention": relative, "pos_att_type": _TERMS if relative else None}


def _read_distance(config: Config) -> int:
    return max(config.get("max_relative_positions", -1), 0) or config.get("max_position_embeddings", 512)


def _check(config: Config) -> None:
    width = config["hidden_size"]
    demand(config, embedding_size=width, pooler_hidden_size=width, talking_head=False, conv_groups=1)
    demand(config, attention_head_size=width // config["num_attention_heads"])
    if (taps := config.get("conv_kernel_size", 0)) and not taps % 2:
        refuse("conv_kernel_size", taps)


def _modules(attention: dict[str, str]) -> dict[str, str]:
    return {
        **bert.modules("deberta.", bert.BLOCK | within("attention.", "attention.self.", attention)),
        "encoder.relative.table": "deberta.encoder.rel_embeddings",
        "encoder.relative.norm": "deberta.encoder.LayerNorm",
        "encoder.convolution.taps": "deberta.encoder.conv.conv",
        "encoder.convolution.norm": "deberta.encoder.conv.LayerNorm",
    }


_OPTIONS = bert.OPTIONS | {
    "learned_positions": entry("position_biased_input", True),
    "token_types": entry("type_vocab_size", 0),
    "relative_positions": Setting(_read_positions, _write_positions),
    "relative_distance": Setting(_read_distance, lambda far, _: {"max_relative_positions": far or -1}),
    "norm_epsilon": entry("layer_norm_eps", 1e-7),
}

DEBERTA = Family(
    model_type="deberta",
    name="Deberta",
    prefix="deberta.",
    options=_OPTIONS | {"key_bias": False},
    check=_check,
    modules=_modules(
        {
            "query": "in_proj",
            "key": "in_proj",
            "value": "in_proj",
            "query.bias": "q_bias",
            "value.bias": "v_bias",
            "distance_query": "pos_q_proj",
            "distance_key": "pos_proj",
        }
    ),
    fuses_by_head=True,
    heads={
        "masked_lm": bert.MASKED_LM,
        "classify": bert.classifier(entry("pooler_hidden_act", "gelu", ACTIVATIONS), "pooler.dense"),
        **bert.PER_TOKEN_HEADS,
    },
    # The authors' names for the masked-LM head are read. BERT's are written, which all of transformers knows.
    other_names={
        "lm_predictions.lm_head.dense.": "cls.predictions.transform.dense.",
        "lm_predictions.lm_head.LayerNorm.": "cls.predictions.transform.LayerNorm.",
        "lm_predictions.lm_head.bias": "cls.predictions.bias",
    },
    constants={"legacy": True},
)

DEBERTA_V2 = dataclasses.replace(
    DEBERTA,
    model_type="deberta-v2",
    name="DebertaV2",
    options={
        **_OPTIONS,
        "relative_buckets": Setting(
            lambda config: max(config.get("position_buckets", -1), 0),
            lambda buckets, _: {"position_buckets": buckets or -1},
        ),
        "relative_norm": Setting(
            lambda config: "layer_norm" in _listed(config, "norm_rel_ebd"),
            lambda norm, arch: {
                "norm_rel_ebd": "layer_norm" if norm and arch.relative_positions != "none" else "none"
            },
        ),
        "relative_shares_projections": entry("share_att_key", False),
        "convolution_width": entry("conv_kernel_size", 0),
        "convolution_activation": entry("conv_act", "tanh", ACTIVATIONS),
    },
    modules=_modules(
        {
            "query": "query_proj",
            "key": "key_proj",
            "value": "value_proj",
            "distance_query": "pos_query_proj",
            "distance_key": "pos_key_proj",
        }
    ),
    fuses_by_head=False,
)
