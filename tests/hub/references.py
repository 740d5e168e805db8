"""Small transformers models with random weights, saved as the hub would hold them."""

import json
import string

import numpy as np
import safetensors.numpy

from tests.marks import needs_module

torch = needs_module("torch")
transformers = needs_module("transformers")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY, FIRST_TEXT_ID = 64, 5
LABELS = ("zebra", "Äpfel", "10")

_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 48,
}
_DEBERTA = _BERT | {"relative_attention": True, "position_biased_input": False, "pos_att_type": "p2c|c2p"}
_DEBERTA_V3 = _DEBERTA | {
    "position_buckets": 8,
    "max_relative_positions": 16,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
_MODERN = _BERT | {
    "local_attention": 8,
    "cls_token_id": 2,
    "sep_token_id": 3,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_T5 = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 14,
    "decoder_start_token_id": 0,
}

# By variant, its `model_type` and config.
VARIANTS = {
    "bert": ("bert", _BERT),
    "minilm": (
        "bert",
        _BERT
        | {
            "hidden_size": 36,
            "num_attention_heads": 12,
            "hidden_act": "gelu_new",
            "tie_word_embeddings": False,
        },
    ),
    "roberta": ("roberta", _BERT | {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-2}),
    "xlm_roberta": ("xlm-roberta", _BERT | {"pad_token_id": 1, "type_vocab_size": 1, "hidden_act": "relu"}),
    "distilbert": ("distilbert", {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}),
    "electra": ("electra", _BERT | {"embedding_size": 8}),
    "mpnet": ("mpnet", _BERT | {"pad_token_id": 1}),
    "albert": ("albert", _BERT | {"embedding_size": 8, "num_hidden_layers": 3}),
    "deberta": ("deberta", _DEBERTA | {"max_relative_positions": 12}),
    "deberta_v2": (
        "deberta-v2",
        _DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu", "share_att_key": False},
    ),
    "deberta_v3": ("deberta-v2", _DEBERTA_V3 | {"legacy": False}),
    "modernbert": ("modernbert", _MODERN),
    "modernbert_wide": (
        "modernbert",
        _MODERN
        | dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias", "classifier_bias"], True)
        | {
            "local_attention": 26,
            "decoder_bias": False,
            "classifier_pooling": "mean",
            "classifier_activation": "silu",
        },
    ),
    "t5": ("t5", _T5),
    "t5_v1_1": (
        "t5",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    ),
}
AUTO = {
    "": "AutoModel",
    "masked_lm": "AutoModelForMaskedLM",
    "generate": "AutoModelForSeq2SeqLM",
    "replaced": "AutoModelForPreTraining",
    "pretraining": "AutoModelForPreTraining",
    "encoder": "AutoModelForTextEncoding",
    "next_sentence": "AutoModelForNextSentencePrediction",
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
}


def auto_class(head):
    return getattr(transformers, AUTO[head])


def save_reference(directory, variant="bert", head="masked_lm", **changes):
    """Returns the model. Biases and norms are random too, or a swapped pair of them would go unseen."""
    model_type, settings = VARIANTS[variant]
    settings = {"vocab_size": VOCABULARY, "pad_token_id": 0} | settings | changes
    if head in ("classify", "tag"):
        settings["id2label"] = dict(enumerate(LABELS))
    model = auto_class(head).from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    if variant == "t5_v1_1" and head == "generate":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = "norm" in name.lower() and name.endswith("weight")
            parameter.copy_(is_scale + 0.3 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(directory)
    write_vocabulary(directory, settings["pad_token_id"])
    if model_type == "mpnet":  # Its own class would add control tokens of another spelling.
        (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return model


def write_vocabulary(directory, pad_id=0):
    controls = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    controls.insert(pad_id, "[PAD]")
    pieces = [*controls, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    (directory / "vocab.txt").write_text("\n".join(pieces) + "\n")


def random_documents(lengths=(21, 5, 9), seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(FIRST_TEXT_ID, VOCABULARY, length) for length in lengths]


def edit_config(directory, *removed, **changes):
    config = json.loads((directory / "config.json").read_text()) | changes
    (directory / "config.json").write_text(
        json.dumps({key: config[key] for key in config.keys() - {*removed}})
    )


def read_tensors(directory):
    return safetensors.numpy.load_file(directory / "model.safetensors")


def write_tensors(directory, tensors):
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
