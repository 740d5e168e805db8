"""Writing a model that ONNX Runtime runs, in float32 or int8."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.exporting import behaviour, new_directory
from mlm.hub.loaded_model import ONNX_MANIFEST, LoadedModel
from mlm.hub.onnx import session
from mlm.hub.onnx.matrices import Matrices
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.quantising import Inputs, Measure, built_in_text, describe, samples, search
from mlm.hub.onnx.session import GRAPH, OnnxModel, Session, output_names, read_export
from mlm.hub.onnx.standalone import write_runner
from mlm.models.architecture import HeadSpec
from mlm.models.heads import LOG_SCALE, scale_of
from mlm.models.model import ModelDef, Weights
from mlm.pipeline.framing import Framer

USUAL_GAP, LARGEST_GAP = 1e-4, 1e-3  # Relative. Between them, rounding in float32 may still be the cause.
MAX_BYTES = 2_100_000_000  # Of weights. Protobuf, and so an ONNX file, ends at 2 GiB.
_LONGEST_PROBE = 160  # Beyond ModernBERT's window, and the distances that DeBERTa tells apart exactly.


class Gap(NamedTuple):
    absolute: float
    relative: float  # As a share of the text's largest output, where that is above 1.

    @property
    def as_share(self) -> str:
        """Words to follow the absolute gap, where that alone would look large."""
        return f", which is {self.relative:.0e} of the largest output" if self.absolute > USUAL_GAP else ""


def export_onnx(
    loaded: LoadedModel,
    heads: list[str],
    out: Path,
    rules: dict[str, Any],
    *,
    int8: bool = False,
    inputs: Inputs = (),
) -> None:
    """Writes the graph of `heads`, the tokenizer and the labels. `out` appears only once they have been run.

    The export is for the first head, whose task has these `rules` for the runner. Int8 must agree with
    float32 on `inputs`, or on built-in text.
    """
    size = sum(weight.nbytes for name, weight in loaded.weights.items() if not name.startswith("decoder."))
    if size > MAX_BYTES:
        raise UserError(
            f"this model has {size / 1e9:.1f} GB of weights, and an ONNX file holds {MAX_BYTES / 1e9} GB; "
            "distil it first, or use --format=hf."
        )
    model = ModelDef.of(loaded.architecture, loaded.heads).bind(loaded.weights)
    # An output beside the first is no head of the export's, which would make it an embedding model.
    described = {name: spec for name, spec in loaded.heads.items() if name not in heads[1:]}
    with new_directory(out) as draft:

        def write(matrices: Matrices) -> OnnxModel:
            (draft / GRAPH).write_bytes(build_graph(model, heads, matrices))
            return read_export(draft, str(out))

        _write_description(dataclasses.replace(loaded, heads=described), heads, rules, draft, int8=int8)
        exact = write(Matrices())
        gap = _checked(loaded, heads, exact, out)
        if int8:
            measures = [Measure(loaded, head, beside=head != heads[0]) for head in heads]
            searched, held_out, probe = samples(measures, inputs, exact)
            del exact  # Its sessions hold several copies of the weights.
            matrices, agreements = search(write, searched, held_out, model, measures[0], probe)
            if failed := [each for each in agreements if not each.is_enough]:
                cure = "" if inputs else ", or name text that suits the model with --data"
                raise UserError(
                    f"{out} was not written: int8{describe(matrices)} keeps only {failed[0].words}, and "
                    f"{failed[0].needed:.0%} is needed; leave --int8 out{cure}."
                )
        written = (draft / GRAPH).stat().st_size
    outputs = " and ".join(name for each in heads for name in output_names(each))
    log.info(f"Wrote {out}: {written / 1e6:,.1f} MB{' in int8' * int8}, giving {outputs}.")
    report = log.info if gap.relative <= USUAL_GAP else log.warning
    report(f"In float32, ONNX Runtime is within {gap.absolute:.0e} of JAX at three shapes{gap.as_share}.")
    if int8:
        kept = " and ".join(each.words for each in agreements)
        log.info(f"Held out, int8{describe(matrices)} keeps {kept}.")


def _write_description(
    loaded: LoadedModel, heads: list[str], rules: dict[str, Any], directory: Path, *, int8: bool
) -> None:
    """All but the graph. The first entries of the manifest are for programs that run it without mlm."""
    head, tokenizer, special = heads[0], loaded.tokenizer, loaded.tokenizer.special
    arch, spec = loaded.architecture, loaded.heads.get(head, HeadSpec(outputs=0))
    length = loaded.usual_length(head, spec)
    loaded.tokenizer.export(directory, max_length=length, token_types=arch.token_types > 1)
    write_runner(directory, head, [name for each in heads for name in output_names(each)], length)
    framing = {
        "opening": [] if special.start is None else [special.start],
        "end": special.end,
        "separators": tokenizer.separators,
        "unknown": special.pad if special.unknown is None else special.unknown,
        "cut_controls": tokenizer.control_cuts,
        "pair": head == "answer" or (head == "classify" and spec.pair is not False),
        "multi_label": spec.multi_label,
    }
    manifest = {
        "format_version": session.FORMAT_VERSION,
        "head": head,
        "labels": spec.labels,
        "max_length": length,
        "prefix": spec.prefix,
        "document_prefix": spec.document_prefix,
        "score_activation": spec.score_activation,
        "int8": int8,
        "logit_scale": float(scale_of(loaded.weights[LOG_SCALE])) if LOG_SCALE in loaded.weights else None,
        "runner": framing | rules,
        "architecture": dataclasses.asdict(arch),
        "heads": {name: dataclasses.asdict(each) for name, each in loaded.heads.items()},
        "last_run": loaded.last_run and dataclasses.asdict(loaded.last_run),
    }
    files.write_json(directory / ONNX_MANIFEST, manifest)


def _checked(loaded: LoadedModel, heads: list[str], export: OnnxModel, out: Path) -> Gap:
    if behaviour(loaded.tokenizer) != behaviour(export.tokenizer):
        raise UserError(f"{out} was not written, as its tokenizer would give other ids.")
    gap = gap_to_jax(loaded, {head: export.session(head) for head in heads})
    if not math.isfinite(gap.absolute):
        raise UserError(f"{out} was not written: the outputs are not numbers, so the weights are damaged.")
    if gap.relative > LARGEST_GAP:
        raise UserError(
            f"{out} was not written: ONNX Runtime differs from JAX by {gap.absolute:.1e}{gap.as_share}; "
            "use --format=hf."
        )
    return gap


def gap_to_jax(loaded: LoadedModel, sessions: dict[str, Session]) -> Gap:
    """The largest difference in batches of three, two and one, which are ever shorter."""
    sentences = [text for (text,) in built_in_text(pairs=False)[:_LONGEST_PROBE]]
    framer = Framer(loaded.tokenizer, min(_LONGEST_PROBE, loaded.architecture.max_length))
    items = framer.frame_texts([[" ".join(sentences)], sentences[:2], ["Yes."]])
    model_def, gaps = ModelDef.of(loaded.architecture, loaded.heads), []

    @jax.jit
    def in_jax(weights: Weights, rows: dict[str, Array]) -> dict[str, Array]:
        model, tokens, mask = model_def.bind(weights), rows[session.IDS], rows[session.MASK]
        types = rows[session.TYPES] if loaded.architecture.token_types > 1 else None
        states = dict.fromkeys(sessions, model.encoder(tokens, mask, types=types))
        if "masked_lm" in sessions and "mask_decoder" in model.heads:
            everywhere = jax.lax.broadcasted_iota(tokens.dtype, tokens.shape, 1)
            states["masked_lm"] = model.at_masks(tokens, mask, everywhere, types=types)
        return {head: model.logits(head, states[head], mask) for head in sessions}

    for head, expected in jax.device_get(in_jax(loaded.weights, session.padded(items))).items():
        for first in range(len(items)):
            for row, found in zip(expected[first:], sessions[head].batch(items[first:]), strict=True):
                gap = np.abs(row[: len(found)] - found).max()
                gaps.append((gap, gap / max(1, np.abs(found).max())))
    return Gap(*np.max(gaps, axis=0).tolist())
