"""Writing a model that ONNX Runtime runs, in float32 or int8."""

import dataclasses
import math
from pathlib import Path

from mlm.console import log
from mlm.errors import UserError
from mlm.hub.exporting import new_directory, tokenizers_agree
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.onnx.agreement import Inputs, Measure, samples
from mlm.hub.onnx.checks import Gap, gap_to_jax
from mlm.hub.onnx.directory import GRAPH, OnnxModel, read_export, write_description
from mlm.hub.onnx.matrices import Matrices
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.quantising import describe, measure_sensitivities, search
from mlm.hub.onnx.session import output_names
from mlm.models.model import ModelDef

USUAL_GAP, LARGEST_GAP = 1e-4, 1e-3  # Relative. Between them, rounding in float32 may still be the cause.
MAX_BYTES = 2_100_000_000  # Of weights. Protobuf, and so an ONNX file, ends at 2 GiB.


def export_onnx(
    loaded: LoadedModel, heads: list[str], out: Path, *, int8: bool = False, inputs: Inputs = ()
) -> None:
    """Writes the graph of `heads`, the tokenizer and the labels. `out` appears only once they have been run.

    The export is for the first head. Int8 must agree with float32 on `inputs`, or on built-in text.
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
            (draft / GRAPH).write_bytes(build_graph(model, heads, matrices).model.SerializeToString())
            return read_export(draft, str(out))

        write_description(dataclasses.replace(loaded, heads=described), heads[0], draft, int8=int8)
        exact = write(Matrices())
        gap = _checked(loaded, heads, exact, out)
        if int8:
            measures = [Measure(loaded, head, beside=head != heads[0]) for head in heads]
            searched, held_out, probe = samples(measures, inputs, exact)
            del exact  # Its sessions hold several copies of the weights.
            matrices, agreements = search(
                write, searched, held_out, lambda: measure_sensitivities(model, measures[0], probe)
            )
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
    report(f"In float32, ONNX Runtime is within {gap.absolute:.0e} of JAX at three shapes{_beside(gap)}.")
    if int8:
        kept = " and ".join(each.words for each in agreements)
        log.info(f"Held out, int8{describe(matrices)} keeps {kept}.")


def _beside(gap: Gap) -> str:
    return f", which is {gap.relative:.0e} of the largest output" if gap.absolute > USUAL_GAP else ""


def _checked(loaded: LoadedModel, heads: list[str], export: OnnxModel, out: Path) -> Gap:
    if not tokenizers_agree(loaded.tokenizer, export.tokenizer):
        raise UserError(f"{out} was not written, as its tokenizer would give other ids.")
    gap = gap_to_jax(loaded, {head: export.session(head) for head in heads})
    if not math.isfinite(gap.absolute):
        raise UserError(f"{out} was not written: the outputs are not numbers, so the weights are damaged.")
    if gap.relative > LARGEST_GAP:
        raise UserError(
            f"{out} was not written: ONNX Runtime differs from JAX by {gap.absolute:.1e}{_beside(gap)}; "
            "use --format=hf."
        )
    return gap
