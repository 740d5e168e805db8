"""BERT and the families that keep its block: RoBERTa, XLM-R, MPNet, ELECTRA, ALBERT and DistilBERT."""

import dataclasses

from mlm.errors import UserError
from mlm.hub.family import ANSWERING, CLASSIFYING, LABELLED, OVER_VOCABULARY, Family, HeadLayout, within
from mlm.hub.settings import ACTIVATIONS, Config, Setting, demand, entry

SIZES = {
    "vocab_size": entry("vocab_size"),
    "layers": entry("num_hidden_layers"),
    "width": entry("hidden_size"),
    "heads": entry("num_attention_heads"),
    "ffn_width": entry("intermediate_size"),
    "init_std": entry("initializer_range", 0.02),
}
ACTIVATION = entry("hidden_act", "gelu", ACTIVATIONS)
OPTIONS = SIZES | {
    "max_length": entry("max_position_embeddings", 512),
    "learned_positions": True,
    "relative_positions": "none",
    "token_types": Setting(
        lambda config: config.get("type_vocab_size", 2),
        lambda count, _: {"type_vocab_size": max(count, 1)},  # Transformers always looks up a type.
    ),
    "attention_bias": True,
    "norm_place": "post",
    "norm_bias": True,
    "norm_epsilon": entry("layer_norm_eps", 1e-12),
    "gated": False,
    "activation": ACTIVATION,
    "ffn_bias": True,
    "dropout": entry("hidden_dropout_prob", 0.1),
    "attention_dropout": entry("attention_probs_dropout_prob", 0.1),
}
EMBEDDINGS = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}
BLOCK = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "ffn.up": "intermediate.dense",
    "ffn.down": "output.dense",
    "ffn_norm": "output.LayerNorm",
}


def modules(prefix: str, block: dict[str, str] = BLOCK, layer: str = "encoder.layer.{}.") -> dict[str, str]:
    """The names of the embeddings and the layers in a family that is laid out as BERT is."""
    embeddings = within("encoder.embeddings.", prefix + "embeddings.", EMBEDDINGS)
    return embeddings | within("encoder.blocks.{}.", prefix + layer, block)


def masked_lm(dense: str, norm: str, output: str, bias_copy: str = "", **options: Setting) -> HeadLayout:
    """The layout of a head that predicts masked tokens."""
    return HeadLayout("ForMaskedLM", {**OVER_VOCABULARY, **options}, dense, norm, output, bias_copy)


def classifier(activation: str | Setting, dense: str, output: str = "classifier") -> HeadLayout:
    """The layout of a head that classifies a text by its first token."""
    options = {**CLASSIFYING, "pooling": "first", "activation": activation}
    return HeadLayout("ForSequenceClassification", options, dense=dense, output=output)


def _check(config: Config) -> None:
    demand(config, position_embedding_type="absolute", embedding_size=config["hidden_size"])


MASKED_LM = masked_lm(
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder",
    "cls.predictions.bias",
    activation=ACTIVATION,
)
PER_TOKEN_HEADS = {
    "tag": HeadLayout("ForTokenClassification", LABELLED, output="classifier"),
    "answer": HeadLayout("ForQuestionAnswering", ANSWERING, output="qa_outputs"),
}
_POOLER = "bert.pooler.dense"
_POOLED = {"pooling": "first", "activation": "tanh"}

BERT = Family(
    model_type="bert",
    name="Bert",
    prefix="bert.",
    options=OPTIONS,
    check=_check,
    modules=modules("bert."),
    heads={
        "masked_lm": MASKED_LM,
        "classify": classifier("tanh", _POOLER),
        **PER_TOKEN_HEADS,
        "next_sentence": HeadLayout(
            "ForNextSentencePrediction", _POOLED | {"outputs": 2}, _POOLER, output="cls.seq_relationship"
        ),
        "pooler": HeadLayout("Model", _POOLED | {"outputs": 0}, dense=_POOLER),
    },
)


def _position_offset(config: Config) -> int:
    """RoBERTa counts positions on from the id of its padding token."""
    return config.get("pad_token_id", 1) + 1


ROBERTA = Family(
    model_type="roberta",
    name="Roberta",
    prefix="roberta.",
    options={
        **OPTIONS,
        "position_offset": Setting(_position_offset, lambda offset, _: {"pad_token_id": max(offset - 1, 0)}),
        "max_length": Setting(
            lambda config: config.get("max_position_embeddings", 512) - _position_offset(config),
            lambda length, arch: {"max_position_embeddings": length + max(arch.position_offset, 1)},
        ),
    },
    check=_check,
    modules=modules("roberta."),
    heads={
        "masked_lm": masked_lm("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
        "classify": classifier("tanh", "classifier.dense", "classifier.out_proj"),
        **PER_TOKEN_HEADS,
        "pooler": HeadLayout("Model", _POOLED | {"outputs": 0}, dense="roberta.pooler.dense"),
    },
)

XLM_ROBERTA = dataclasses.replace(ROBERTA, model_type="xlm-roberta", name="XLMRoberta")

_MPNET_BLOCK = BLOCK | {
    "attention.query": "attention.attn.q",
    "attention.key": "attention.attn.k",
    "attention.value": "attention.attn.v",
    "attention.output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}
_MPNET_OFFSET, _MPNET_BUCKETS = 2, 32  # Transformers uses these whatever the config says.

MPNET = Family(
    model_type="mpnet",
    name="MPNet",
    prefix="mpnet.",
    options={
        **OPTIONS,
        "position_offset": Setting(lambda _: _MPNET_OFFSET, lambda *_: {"pad_token_id": _MPNET_OFFSET - 1}),
        "max_length": Setting(
            lambda config: config.get("max_position_embeddings", 512) - _MPNET_OFFSET,
            lambda length, _: {"max_position_embeddings": length + _MPNET_OFFSET},
        ),
        "token_types": 0,
        "relative_positions": "buckets",
        "relative_buckets": _MPNET_BUCKETS,
        "relative_distance": 128,
    },
    check=lambda config: demand(config, relative_attention_num_buckets=_MPNET_BUCKETS),
    modules=modules("mpnet.", _MPNET_BLOCK)
    | {"encoder.relative.table": "mpnet.encoder.relative_attention_bias"},
    heads={
        **ROBERTA.heads,
        "pooler": HeadLayout("Model", _POOLED | {"outputs": 0}, dense="mpnet.pooler.dense"),
    },
)

_EMBEDDING_WIDTH = entry("embedding_size", 128)

ELECTRA = Family(
    model_type="electra",
    name="Electra",
    prefix="electra.",
    options=OPTIONS | {"embedding_width": _EMBEDDING_WIDTH},
    check=lambda config: demand(config, position_embedding_type="absolute"),
    modules=modules("electra.") | {"encoder.embeddings.projection": "electra.embeddings_project"},
    heads={
        "masked_lm": masked_lm(
            "generator_predictions.dense",
            "generator_predictions.LayerNorm",
            "generator_lm_head",
            dense_width=_EMBEDDING_WIDTH,
        ),
        "classify": classifier("gelu", "classifier.dense", "classifier.out_proj"),
        **PER_TOKEN_HEADS,
        "replaced": HeadLayout(
            "ForPreTraining",
            {"outputs": 1, "activation": ACTIVATION},
            dense="discriminator_predictions.dense",
            output="discriminator_predictions.dense_prediction",
        ),
    },
)

_ALBERT_ACTIVATION = entry("hidden_act", "gelu_new", ACTIVATIONS)
_ALBERT_BLOCK = {
    "attention.query": "attention.query",
    "attention.key": "attention.key",
    "attention.value": "attention.value",
    "attention.output": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "ffn.up": "ffn",
    "ffn.down": "ffn_output",
    "ffn_norm": "full_layer_layer_norm",
}


def _check_albert(config: Config) -> None:
    demand(config, position_embedding_type="absolute", num_hidden_groups=1, inner_group_num=1)
    if _EMBEDDING_WIDTH.read(config) == config["hidden_size"]:  # It would still project, and we would not.
        raise UserError("ALBERT is supported only where embedding_size differs from hidden_size.")


ALBERT = Family(
    model_type="albert",
    name="Albert",
    prefix="albert.",
    options={
        **OPTIONS,
        "shared_layers": True,
        "embedding_width": _EMBEDDING_WIDTH,
        "activation": _ALBERT_ACTIVATION,
        "dropout": entry("hidden_dropout_prob", 0.0),
        "attention_dropout": entry("attention_probs_dropout_prob", 0.0),
    },
    check=_check_albert,
    modules=modules("albert.", _ALBERT_BLOCK, "encoder.albert_layer_groups.0.albert_layers.{}.")
    | {"encoder.embeddings.projection": "albert.encoder.embedding_hidden_mapping_in"},
    heads={
        "masked_lm": masked_lm(
            "predictions.dense",
            "predictions.LayerNorm",
            "predictions.decoder",
            "predictions.bias",
            dense_width=_EMBEDDING_WIDTH,
            activation=_ALBERT_ACTIVATION,
        ),
        "classify": classifier("tanh", "albert.pooler"),
        **PER_TOKEN_HEADS,
        "pooler": HeadLayout("Model", _POOLED | {"outputs": 0}, dense="albert.pooler"),
    },
)

_DISTILBERT_ACTIVATION = entry("activation", "gelu", ACTIVATIONS)
_DISTILBERT_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "ffn.up": "ffn.lin1",
    "ffn.down": "ffn.lin2",
    "ffn_norm": "output_layer_norm",
}

DISTILBERT = Family(
    model_type="distilbert",
    name="DistilBert",
    prefix="distilbert.",
    options={
        **OPTIONS,
        "layers": entry("n_layers"),
        "width": entry("dim"),
        "heads": entry("n_heads"),
        "ffn_width": entry("hidden_dim"),
        "token_types": 0,
        "norm_epsilon": 1e-12,
        "activation": _DISTILBERT_ACTIVATION,
        "dropout": entry("dropout", 0.1),
        "attention_dropout": entry("attention_dropout", 0.1),
    },
    modules=modules("distilbert.", _DISTILBERT_BLOCK, "transformer.layer.{}."),
    heads={
        "masked_lm": masked_lm(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", activation=_DISTILBERT_ACTIVATION
        ),
        "classify": classifier("relu", "pre_classifier"),
        **PER_TOKEN_HEADS,
    },
)
