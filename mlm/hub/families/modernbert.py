"""ModernBERT. Transformers 4 and 5 spell its layer pattern and RoPE bases differently; both are written."""

from mlm.hub.families import bert
from mlm.hub.family import ANSWERING, CLASSIFYING, LABELLED, OVER_VOCABULARY, Family, HeadLayout, within
from mlm.hub.settings import ACTIVATIONS, Config, Options, Setting, demand, entry, refuse
from mlm.models.architecture import Architecture

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _pattern(layers: int, global_every: int) -> list[str]:
    return [_LOCAL if layer % global_every else _GLOBAL for layer in range(layers)]


def _read_global_every(config: Config) -> int:
    layers, stated = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    for period in (stated, *range(1, layers + 1)):
        if config.get("layer_types") in (None, _pattern(layers, period)):
            return period
    return refuse("layer_types", config["layer_types"])


def _read_window(config: Config) -> int:
    if _read_global_every(config) == 1:
        return 0
    return config.get("local_attention", 128) // 2 or refuse("local_attention", config["local_attention"])


def _write_window(window: int, architecture: Architecture) -> Config:
    period = architecture.global_every if window else 1
    entries = {"global_attn_every_n_layers": period, "layer_types": _pattern(architecture.layers, period)}
    return entries | ({"local_attention": 2 * window} if window else {})


def _read_base(config: Config, layer_type: str, older_key: str, default: float) -> float:
    rope = (config.get("rope_parameters") or {}).get(layer_type) or {}
    demand(rope, rope_type="default", partial_rotary_factor=1)
    return rope.get("rope_theta", config.get(older_key, default)) or _read_global_base(config)


def _read_global_base(config: Config) -> float:
    return _read_base(config, _GLOBAL, "global_rope_theta", 160_000.0)


def _write_bases(_: float, architecture: Architecture) -> Config:
    bases = {_GLOBAL: float(architecture.rotary_base), _LOCAL: float(architecture.local_rotary_base)}
    return {
        "global_rope_theta": bases[_GLOBAL],
        "local_rope_theta": bases[_LOCAL],
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": bases[kind]} for kind in bases},
    }


def _head(task: str, options: Options, output: str = "classifier") -> HeadLayout:
    transform = {
        "dense_bias": entry("classifier_bias", False),
        "activation": entry("classifier_activation", "gelu", ACTIVATIONS),
    }
    return HeadLayout(task, {**transform, **options}, dense="head.dense", norm="head.norm", output=output)


_BLOCK = {
    "attention_norm": "attn_norm",
    "attention.query": "attn.Wqkv",
    "attention.key": "attn.Wqkv",
    "attention.value": "attn.Wqkv",
    "attention.output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn.up": "mlp.Wi",
    "ffn.gate": "mlp.Wi",
    "ffn.down": "mlp.Wo",
}
_POOLING = entry("classifier_pooling", "cls", {"cls": "first", "mean": "mean"})

MODERNBERT = Family(
    model_type="modernbert",
    name="ModernBert",
    prefix="model.",
    options={
        **bert.SIZES,
        "max_length": entry("max_position_embeddings", 8192),
        "embedding_norm": True,
        "relative_positions": "rotary",
        "rotary_base": Setting(_read_global_base, _write_bases),
        "local_rotary_base": Setting(lambda config: _read_base(config, _LOCAL, "local_rope_theta", 10_000.0)),
        "window": Setting(_read_window, _write_window),
        "global_every": Setting(_read_global_every),
        "attention_bias": entry("attention_bias", False),
        "norm_place": "pre",
        "norm_bias": entry("norm_bias", False),
        "norm_epsilon": entry("norm_eps", 1e-5),
        "gated": True,
        "activation": entry("hidden_activation", "gelu", ACTIVATIONS),
        "ffn_bias": entry("mlp_bias", False),
        "dropout": entry("mlp_dropout", 0.0),
        "attention_dropout": entry("attention_dropout", 0.0),
    },
    check=lambda config: demand(config, rope_scaling=None),
    modules={
        "encoder.embeddings.tokens": "model.embeddings.tok_embeddings",
        "encoder.embeddings.norm": "model.embeddings.norm",
        **within("encoder.blocks.{}.", "model.layers.{}.", _BLOCK),
        "encoder.final_norm": "model.final_norm",
    },
    heads={
        "masked_lm": _head(
            "ForMaskedLM", {**OVER_VOCABULARY, "output_bias": entry("decoder_bias", True)}, "decoder"
        ),
        "classify": _head("ForSequenceClassification", {**CLASSIFYING, "pooling": _POOLING}),
        "tag": _head("ForTokenClassification", LABELLED),
        "answer": _head("ForQuestionAnswering", ANSWERING),
    },
)
