"""T5 v1.0 and v1.1 (which Flan-T5 shares), with or without the decoder."""

from mlm.hub.family import OVER_VOCABULARY, Family, HeadLayout, within
from mlm.hub.settings import ACTIVATIONS, Config, Setting, demand, entry, refuse
from mlm.models.architecture import Architecture


def _read_decoder_layers(config: Config) -> int:
    if config.get("is_encoder_decoder") is False or config.get("architectures") == ["T5EncoderModel"]:
        return 0
    return config.get("num_decoder_layers") or config["num_layers"]


def _write_decoder_layers(layers: int, _: Architecture) -> Config:
    return {"is_encoder_decoder": layers > 0, "num_decoder_layers": layers or None}


def _read_gated(config: Config) -> bool:
    return config.get("is_gated_act", config.get("feed_forward_proj", "relu").startswith("gated-"))


def _read_activation(config: Config) -> str:
    kind = config.get("feed_forward_proj", "relu")
    name = config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    return ACTIVATIONS.get(name) or refuse("feed_forward_proj", kind)


def _write_feed_forward(gated: bool, architecture: Architecture) -> Config:
    name = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == architecture.activation)
    kind = f"gated-{name.removesuffix('_new')}" if gated else name
    return {"feed_forward_proj": kind, "dense_act_fn": name, "is_gated_act": gated}


def _read_output_scale(config: Config) -> float:
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    return config["d_model"] ** -0.5 if scaled else 1.0


def _attention(ours: str, index: int, theirs: str) -> dict[str, str]:
    matrices = {"query": "q", "key": "k", "value": "v", "output": "o"}
    return within(f"{ours}.", f"{index}.{theirs}.", matrices) | {f"{ours}_norm": f"{index}.layer_norm"}


def _stack(name: str, attentions: dict[str, str], ffn_index: int, gated: bool) -> dict[str, str]:
    matrices = {"up": "wi_0" if gated else "wi", "gate": "wi_1", "down": "wo"}
    ffn = within("ffn.", f"{ffn_index}.DenseReluDense.", matrices) | {"ffn_norm": f"{ffn_index}.layer_norm"}
    return {
        **within(name + ".blocks.{}.", name + ".block.{}.layer.", attentions | ffn),
        f"{name}.relative.table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.final_norm": f"{name}.final_layer_norm",
    }


def _modules(architecture: Architecture) -> dict[str, str]:
    own = _attention("attention", 0, "SelfAttention")
    cross = _attention("cross_attention", 1, "EncDecAttention")
    return {
        "encoder.embeddings.tokens": "shared",
        **_stack("encoder", own, 1, architecture.gated),
        **_stack("decoder", own | cross, 2, architecture.gated),
    }


_DROPOUT = entry("dropout_rate", 0.1)
_OUTPUT = {
    **OVER_VOCABULARY,
    "output_bias": False,
    "input_scale": Setting(_read_output_scale, lambda scale, _: {"scale_decoder_outputs": scale != 1}),
}

T5 = Family(
    model_type="t5",
    name="T5",
    prefix="",
    options={
        "vocab_size": entry("vocab_size"),
        "layers": entry("num_layers"),
        "decoder_layers": Setting(_read_decoder_layers, _write_decoder_layers),
        "width": entry("d_model"),
        "heads": entry("num_heads"),
        "head_width": entry("d_kv"),
        "ffn_width": entry("d_ff"),
        "max_length": entry("n_positions", 512),
        "embedding_norm": False,
        "relative_positions": "buckets",
        "relative_buckets": entry("relative_attention_num_buckets", 32),
        "relative_distance": entry("relative_attention_max_distance", 128),
        "scale_attention": False,
        "norm": "rms",
        "norm_place": "pre",
        "norm_epsilon": entry("layer_norm_epsilon", 1e-6),
        "gated": Setting(_read_gated, _write_feed_forward),
        "activation": Setting(_read_activation),
        "dropout": _DROPOUT,
        "attention_dropout": Setting(_DROPOUT.read),
    },
    check=lambda config: demand(config, decoder_start_token_id=config.get("pad_token_id", 0)),
    modules=_modules,
    other_names={"encoder.embed_tokens.": "shared.", "decoder.embed_tokens.": "shared."},
    heads={"generate": HeadLayout("ForConditionalGeneration", _OUTPUT, output="lm_head")},
    headless_task=lambda architecture: "Model" if architecture.decoder_layers else "EncoderModel",
)
