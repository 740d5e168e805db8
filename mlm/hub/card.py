"""The model card of an export."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from mlm.config import flatten
from mlm.hub.fitting import Fit, main_head
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.heads import LOG_SCALE, scale_of

# By the end of a class's name: its `Auto` class and the hub's name for the task.
_USES = {
    "ForMaskedLM": ("AutoModelForMaskedLM", "fill-mask"),
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "token-classification"),
    "ForQuestionAnswering": ("AutoModelForQuestionAnswering", "question-answering"),
    "ForConditionalGeneration": ("AutoModelForSeq2SeqLM", ""),
    "ForNextSentencePrediction": ("AutoModelForNextSentencePrediction", ""),
    "ForPreTraining": ("AutoModelForPreTraining", ""),
    "EncoderModel": ("AutoModelForTextEncoding", "feature-extraction"),
    "Model": ("AutoModel", "feature-extraction"),
}
# Each row's title, its place in `LoadedModel.history`, and the format of a number there.
_OBJECTIVE = ("Objective", "config.objective", "")
_RECIPE = (
    ("Peak learning rate", "config.train.learning_rate", "g"),
    ("Steps done", "step", ","),
    ("Steps planned", "steps", ","),
)
_PRETRAINING = (
    _OBJECTIVE,
    ("Share of tokens masked", "config.masking.rate", ".0%"),
    ("Share masked by the last step", "config.masking.final_rate", ".0%"),
    ("Tokens in a row", "config.data.length", ","),
    ("Rows in a batch", "config.train.batch", ","),
    *_RECIPE,
    ("Tokens seen", "tokens_seen", ",.0f"),
    ("Documents in the data", "data.documents", ","),
    ("Tokens in the data", "data.tokens", ","),
    ("Held-out loss", "metrics.valid_loss", ".3f"),
    ("Held-out accuracy", "metrics.valid_accuracy", ".1%"),
    ("Loss of guessing by frequency", "metrics.baseline_loss", ".3f"),
    ("Masked tokens' part of the held-out loss", "metrics.valid_masked_loss", ".3f"),
    ("Their part of the loss of guessing", "metrics.baseline_masked_loss", ".3f"),
)
_FINE_TUNING = (
    _OBJECTIVE,
    ("Examples in a batch", "config.train.batch", ","),
    *_RECIPE,
    ("Examples in the data", "data.documents", ","),
    ("Cross-validated accuracy", "metrics.cv_accuracy", ".1%"),
    ("Its standard deviation over the folds", "metrics.cv_accuracy_std", ".1%"),
    ("Held-out examples", "metrics.valid_examples", ",.0f"),
    ("Held-out loss", "metrics.valid_loss", ".3f"),
    ("Held-out accuracy", "metrics.valid_accuracy", ".1%"),
    ("Held-out exact match", "metrics.valid_exact_match", ".1%"),
    ("Held-out F1", "metrics.valid_f1", ".1%"),
    ("Held-out Matthews correlation", "metrics.valid_matthews", ".3f"),
    ("Held-out Pearson correlation", "metrics.valid_pearson", ".3f"),
    ("Held-out Spearman correlation", "metrics.valid_spearman", ".3f"),
    ("Held-out nDCG@10", "metrics.valid_ndcg_at_10", ".3f"),
    ("Held-out recall@100", "metrics.valid_recall_at_100", ".1%"),
    ("Held-out recall@1, text to image", "metrics.valid_text_to_image_recall_at_1", ".1%"),
    ("Held-out recall@1, image to text", "metrics.valid_image_to_text_recall_at_1", ".1%"),
    ("Held-out zero-shot accuracy", "metrics.valid_zero_shot_accuracy", ".1%"),
)
_PATH = 'path = "."  # This directory, or its name on the hub.'


def model_card(loaded: LoadedModel, fit: Fit, title: str) -> str:
    """Markdown that names no local path: the model's shape, descent, use and training."""
    embeds = "embed" in loaded.current_heads
    library = "sentence-transformers" if embeds else "transformers"
    task = "sentence-similarity" if embeds else _USES[fit.task][1]
    architecture, size = loaded.architecture, sum(weight.size for weight in loaded.weights.values())
    source = loaded.origin.get("source", "")
    # Only a hub name has a slash, and only what the pattern allows may stand in the YAML.
    base = source if loaded.history and re.fullmatch(r"[\w.-]+/[\w.-]+", source, re.ASCII) else ""
    facts = {"library_name": library, "pipeline_tag": task, "base_model": base}
    lines = [
        "---",
        *(f"{key}: {value}" for key, value in facts.items() if value),
        "---",
        "",
        f"# {_plain(title)}",
        "",
        f"A `{fit.family.name}{fit.task}` with {architecture.layers} layers of width {architecture.width}, "
        f"{architecture.vocab_size:,} token ids and {size / 1e6:,.1f}M weights. {_descent(loaded)}",
        "",
        "```python",
        *(_embedding_code(loaded.heads["embed"]) if embeds else _loading_code(_USES[fit.task][0])),
        "```",
    ]
    used = "embed" if embeds else main_head(loaded)
    if used in loaded.heads:
        lines += _head_notes(loaded.heads[used])
    if "temperature" in loaded.current_heads:
        scale = scale_of(loaded.weights[LOG_SCALE])
        lines += [
            "",
            f"Its vectors lie in an image model's space. For logits, multiply cosines by {scale:.4g}.",
        ]
    if others := [head for head in loaded.heads if head not in ([used] if embeds else fit.heads[:1])]:
        lines += ["", f"The weight file also holds these heads: {', '.join(map(_plain, others))}."]
    if "mask_decoder" in loaded.heads:
        lines += ["", "Transformers does not run the mask decoder, so it fills in masks less well than mlm."]
    if rows := _training_rows(loaded.history):
        lines += ["", "## Training", "", "| | |", "| --- | --- |", *rows]
    if loaded.history.get("metrics") and (caveat := loaded.history.get("caveat")):
        lines += ["", f"No held-out figures are given, since they were {_plain(caveat)}."]
    return "\n".join(lines) + "\n"


def _loading_code(auto_class: str) -> list[str]:
    return [
        f"from transformers import {auto_class}, AutoTokenizer",
        "",
        _PATH,
        "tokenizer = AutoTokenizer.from_pretrained(path)",
        f"model = {auto_class}.from_pretrained(path)",
    ]


def _embedding_code(spec: HeadSpec) -> list[str]:
    prompt = ', prompt_name="query"' if spec.prefix else ""
    document_prompt = ', prompt_name="document"' if spec.document_prefix else ""
    return [
        "from sentence_transformers import SentenceTransformer",
        "",
        _PATH,
        "model = SentenceTransformer(path)",
        f'documents = model.encode(["The ferry leaves at noon.", "Bread needs time."]{document_prompt})',
        f'print(model.similarity(model.encode(["When does the boat go?"]{prompt}), documents))',
    ]


def _head_notes(spec: HeadSpec) -> list[str]:
    labels = ", ".join(map(_plain, spec.labels[:50])) + " ..." * (len(spec.labels) > 50)
    notes = {
        f"Its labels are {labels}.": len(spec.labels) > 1,
        "Any number of them may hold at once.": spec.multi_label,
        f"It is meant for at most {spec.length:,} tokens at a time.": spec.length,
        f'It was trained with the prefix "{_plain(spec.prefix)}".': spec.prefix,
        f'Documents get the prefix "{_plain(spec.document_prefix)}".': spec.document_prefix,
    }
    said = " ".join(note for note, applies in notes.items() if applies)
    return ["", said] if said else []


def _descent(loaded: LoadedModel) -> str:
    source = _plain(loaded.origin.get("source", ""))
    if loaded.history.get("config", {}).get("teacher"):
        return f"Distilled with mlm; it descends from {source}." if source else "Distilled with mlm."
    if source:
        return f"Trained further with mlm, from {source}." if loaded.history else f"Converted from {source}."
    return "Trained with mlm."


def _training_rows(history: Mapping[str, Any]) -> list[str]:
    rows, facts = [], flatten(history)
    for title, place, style in _FINE_TUNING if history.get("unit") == "examples" else _PRETRAINING:
        if place.startswith("metrics.") and history.get("caveat"):
            continue
        value = facts.get(place)
        if isinstance(value, int | float):
            rows.append(f"| {title} | {value:{style}} |")
        elif isinstance(value, str) and value:
            rows.append(f"| {title} | {_plain(PurePath(value).name)} |")  # An objective may be a file.
    return rows


def _plain(text: str) -> str:
    r"""Keeps a user's text from being read as Markdown or HTML.

    >>> print(_plain("<b>a|b</b>\n# c"))
    \<b\>a\|b\</b\> \# c
    """
    one_line = " ".join(text.encode(errors="replace").decode().split())
    return re.sub(r"([\\`*_\[\]<>|#&~!$:])", r"\\\1", one_line)
