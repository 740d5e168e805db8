"""Writing a model that ONNX Runtime runs, in float32 or int8."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from onnxruntime.quantization import quant_utils, quantize_dynamic

from mlm.console import log
from mlm.errors import UserError
from mlm.hub.exporting import new_directory, tokenizers_agree
from mlm.hub.onnx.checks import Gap, agreement, gap_to_jax, usual_inputs
from mlm.hub.onnx.directory import GRAPH, read_export, write_description
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.session import Session, output_names
from mlm.hub.snapshot import Snapshot
from mlm.models.model import Blueprint

USUAL_GAP, LARGEST_GAP = 1e-4, 1e-3  # Relative. Between them, rounding in float32 may still be the cause.
MOST_BYTES = 2_100_000_000  # Of weights. Protobuf, and so an ONNX file, ends at 2 GiB.
LEAST_AGREEMENT = 0.95

Inputs = Sequence[Sequence[str]]


def export_onnx(
    snapshot: Snapshot, heads: list[str], out: Path, *, int8: bool = False, inputs: Inputs | None = None
) -> None:
    """Writes the graph of `heads`, the tokenizer and the labels. `out` appears only once they have been run.

    The export is for the first head, whose int8 outputs are compared on `inputs`, which are texts or pairs.
    """
    size = sum(weight.nbytes for name, weight in snapshot.weights.items() if not name.startswith("decoder."))
    if size > MOST_BYTES:
        raise UserError(
            f"this model has {size / 1e9:.1f} GB of weights, and an ONNX file holds {MOST_BYTES / 1e9} GB; "
            "distil it first, or use --format=hf."
        )
    head = heads[0]
    inputs = inputs or usual_inputs(head, snapshot.heads[head])
    # An output beside the first is no head of the export's, which would make it an embedding model.
    described = {name: spec for name, spec in snapshot.heads.items() if name not in heads[1:]}
    with new_directory(out) as draft:
        large = _write_graph(snapshot, heads, draft / GRAPH)
        write_description(dataclasses.replace(snapshot, heads=described), head, draft, int8=int8)
        exact, gap = _checked(snapshot, heads, draft, out)
        if int8:
            _quantise(draft / GRAPH, large)
            level, words = agreement(
                snapshot, head, exact, read_export(draft, str(out)).session(head), inputs
            )
        written = (draft / GRAPH).stat().st_size
    outputs = " and ".join(name for each in heads for name in output_names(each))
    log.info(f"Wrote {out}: {written / 1e6:,.1f} MB{' in int8' * int8}, giving {outputs}.")
    report = log.info if gap.relative <= USUAL_GAP else log.warning
    report(f"In float32, ONNX Runtime is within {gap.absolute:.0e} of JAX at three shapes{_beside(gap)}.")
    if int8:
        log.info(f"Int8 against float32, on {len(inputs):,} inputs: {words}.")
        if not level >= LEAST_AGREEMENT:
            log.warning("int8 changes this model's outputs; measure it with eval, or leave --int8 out.")


def _beside(gap: Gap) -> str:
    return f", which is {gap.relative:.0e} of the largest output" if gap.absolute > USUAL_GAP else ""


def _write_graph(snapshot: Snapshot, heads: list[str], file: Path) -> list[str]:
    """Returns the nodes to quantise."""
    graph = build_graph(Blueprint.of(snapshot.architecture, snapshot.heads).bind(snapshot.weights), heads)
    quant_utils.add_pre_process_metadata(graph.model)  # Or the quantiser asks for a step that is not needed.
    file.write_bytes(graph.model.SerializeToString())
    return graph.large


def _checked(snapshot: Snapshot, heads: list[str], draft: Path, out: Path) -> tuple[Session, Gap]:
    """The first head's session, from the files as they were written."""
    export = read_export(draft, str(out))
    if not tokenizers_agree(snapshot.tokenizer, export.tokenizer):
        raise UserError(f"{out} was not written, as its tokenizer would give other ids.")
    gap = gap_to_jax(snapshot, {head: export.session(head) for head in heads})
    if not math.isfinite(gap.absolute):
        raise UserError(f"{out} was not written: the outputs are not numbers, so the weights are damaged.")
    if gap.relative > LARGEST_GAP:
        raise UserError(
            f"{out} was not written: ONNX Runtime differs from JAX by {gap.absolute:.1e}{_beside(gap)}; "
            "use --format=hf."
        )
    return export.session(heads[0]), gap


def _quantise(file: Path, nodes: list[str]) -> None:
    """Weights are rounded now, and activations as they arise, so no text is needed for calibration."""
    if nodes:  # It would take none for all.
        quantize_dynamic(
            file,
            file,
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,  # With all eight bits, sums overflow on x86 processors without VNNI.
            extra_options={"MatMulConstBOnly": False},  # A tied head's matrix comes from a Transpose.
        )
