"""Runs one model here and in transformers on the same documents, and measures how far they differ."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from mlm.hub.families import FAMILIES
from mlm.hub.family import links_of
from mlm.models.model import ModelDef

IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Gaps:
    """The largest absolute differences; that of gradients is a share of the largest gradient."""

    padded: float
    packed: float
    loss: float
    gradient: float


def lay_out(documents, fill):
    """A padded row for each document, and a last row with them all."""
    rows = [*documents, np.concatenate(documents)]
    return np.stack([np.pad(row, (0, len(rows[-1]) + 1 - len(row)), constant_values=fill) for row in rows])


def pad(documents, fill):
    return torch.tensor(lay_out(documents, fill)[:-1, : max(map(len, documents))])


def segments_of(documents):
    return lay_out([np.full(len(document), number) for number, document in enumerate(documents, 1)], 0)


def peer_inputs(model, documents, types=None):
    inputs = {
        "input_ids": pad(documents, model.config.pad_token_id),
        "attention_mask": pad([np.ones_like(document) for document in documents], 0),
    }
    return inputs | ({"token_type_ids": pad(types, 0)} if types else {})


def compare(loaded, model, documents, targets):
    """`targets` has a row for each document: T5's target, or the labels, IGNORED where there are none."""
    head = next(name for name in ("generate", "masked_lm", "replaced") if name in loaded.heads)
    types = None
    if loaded.architecture.token_types > 1:
        types = [(np.arange(len(document)) > len(document) // 2).astype(int) for document in documents]
    theirs = model(
        **peer_inputs(model, documents, types), labels=pad(targets, 0 if head == "replaced" else IGNORED)
    )
    model.zero_grad()
    theirs.loss.backward()
    (loss, logits), gradients = _our_step(loaded, head, documents, types, targets)

    logits, padded, packed, start = np.asarray(logits), 0.0, 0.0, 0
    for row, target in enumerate(targets):
        expected = theirs.logits[row, : len(target)].detach().numpy().reshape(len(target), -1)
        padded = np.maximum(padded, abs(logits[row, : len(target)] - expected).max())
        packed = np.maximum(packed, abs(logits[-1, start : start + len(target)] - expected).max())
        start += len(target)
    gradient = _gradient_gap(loaded, head, gradients, model)
    return Gaps(float(padded), float(packed), abs(float(loss) - theirs.loss.item()), gradient)


def _our_step(loaded, head, documents, types, targets):
    """Each document counts twice, padded and packed, which leaves the mean loss as it is."""
    model_def, pad_id = ModelDef.of(loaded.architecture, loaded.heads), loaded.tokenizer.special.pad
    tokens, segments, labels = lay_out(documents, pad_id), segments_of(documents), lay_out(targets, IGNORED)
    at = np.argsort(labels == IGNORED, axis=1, kind="stable")[:, : (labels != IGNORED).sum(axis=1).max()]
    chosen = np.take_along_axis(labels, at, axis=1)

    def step(weights, tokens, segments):
        model = model_def.bind(weights)
        options = {"types": jnp.asarray(lay_out(types, 0))} if types else {}
        hidden = model.encoder(tokens, segments, **options)
        if head == "generate":
            shifted = jnp.asarray(lay_out([np.append(pad_id, target[:-1]) for target in targets], pad_id))
            hidden = model.decoder(
                shifted, model.token_table, hidden, segments=segments_of(targets), input_segments=segments
            )
            selected = jnp.take_along_axis(hidden, at[..., None], axis=1)
        else:
            selected = model.encoder(tokens, segments, positions=jnp.asarray(at), **options)
        logits = model.logits(head, selected)
        if head == "replaced":
            losses = optax.sigmoid_binary_cross_entropy(logits[..., 0], chosen.clip(0))
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, chosen.clip(0))
        return losses.mean(where=chosen != IGNORED), model.logits(head, hidden)

    return jax.jit(jax.value_and_grad(step, has_aux=True))(loaded.weights, tokens, segments)


def _gradient_gap(loaded, head, gradients, model):
    family = FAMILIES[model.config.model_type]
    parameters = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        for other, usual in family.other_names.items():
            name = name.replace(other, usual)
        parameters[name] = parameter
    parameters.setdefault("cls.predictions.decoder.bias", parameters.get("cls.predictions.bias"))
    wanted = ("encoder.", "decoder.", f"heads.{head}.")
    shapes = {name: gradient.shape for name, gradient in gradients.items() if name.startswith(wanted)}
    links = links_of(family, loaded.architecture, {head: family.heads[head]}, shapes)
    learning = [parameter for parameter in model.parameters() if parameter.grad is not None]
    assert {id(parameters[name]) for name, _ in links} == set(map(id, learning))
    gaps = [abs(link.join(gradients) - parameters[name].grad.numpy()).max() for name, link in links]
    return float(np.max(gaps)) / max(parameter.grad.abs().max().item() for parameter in learning)


def load_strictly(auto_class, directory):
    """Loads an export, which must leave no weight of the class to chance."""
    model, report = auto_class.from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()
