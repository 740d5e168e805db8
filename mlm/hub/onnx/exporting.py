"""Writing a model that ONNX Runtime runs, in float32 or int8."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from onnxruntime.quantization import quant_utils, quantize_dynamic

from mlm.console import log
from mlm.errors import UserError
from mlm.hub.exporting import new_directory, tokenizers_agree
from mlm.hub.onnx.checks import agreement, gaps_to_jax, usual_inputs
from mlm.hub.onnx.directory import GRAPH, read_export, write_description
from mlm.hub.onnx.graph import Graph
from mlm.hub.onnx.model import build_graph
from mlm.hub.snapshot import Snapshot
from mlm.models.model import Blueprint

TOLERANCE = 1e-4  # As a share of the largest output, where that is above 1.
MOST_BYTES = 2_100_000_000  # Of weights. Protobuf, and so an ONNX file, ends at 2 GiB.
LEAST_AGREEMENT = 0.95

Inputs = Sequence[Sequence[str]]


def export_onnx(
    snapshot: Snapshot, heads: list[str], out: Path, *, int8: bool = False, inputs: Inputs | None = None
) -> None:
    """Writes the graph of `heads`, the tokenizer and the labels. `out` appears only once they have been run.

    The export is for the first head, whose int8 outputs are compared on `inputs`, which are texts or pairs.
    """
    blueprint = Blueprint.of(snapshot.architecture, snapshot.heads)
    size = sum(
        4 * snapshot.weights[name].size for name in blueprint.shapes if not name.startswith("decoder.")
    )
    if size > MOST_BYTES:
        raise UserError(
            f"this model has {size / 1e9:.1f} GB of weights, and an ONNX file holds {MOST_BYTES / 1e9} GB; "
            "distil it first, or use --format=hf."
        )
    # An output beside the first is no head of the export's, which would make it an embedding model.
    described = {name: spec for name, spec in snapshot.heads.items() if name not in heads[1:]}
    with new_directory(out) as draft:
        graph = build_graph(blueprint.bind(snapshot.weights), heads)
        quant_utils.add_pre_process_metadata(graph.model)  # Or the quantiser asks for a needless step.
        (draft / GRAPH).write_bytes(graph.model.SerializeToString())
        write_description(dataclasses.replace(snapshot, heads=described), heads[0], draft, int8=int8)
        exact = read_export(draft, str(out))
        if not tokenizers_agree(snapshot.tokenizer, exact.tokenizer):
            raise UserError(f"{out} was not written, as its tokenizer would give other ids.")
        gap, share = gaps_to_jax(snapshot, {head: exact.session(head) for head in heads})
        if not share <= TOLERANCE:
            cause = f"differs from JAX by {gap:.1e}" if gap == gap else "gives outputs that are not numbers"
            raise UserError(
                f"{out} was not written: in ONNX Runtime the model {cause}. Its weights may be damaged."
            )
        if int8:
            _quantise(graph, draft / GRAPH)
            inputs = inputs or usual_inputs(heads[0], snapshot.heads[heads[0]])
            rounded = read_export(draft, str(out)).session(heads[0])
            level, words = agreement(snapshot, heads[0], exact.session(heads[0]), rounded, inputs)
        written = (draft / GRAPH).stat().st_size
    outputs = " and ".join(output.name for output in graph.model.graph.output)
    log.info(f"Wrote {out}: {written / 1e6:,.1f} MB{' in int8' * int8}, giving {outputs}.")
    log.info(f"In float32, ONNX Runtime is within {gap:.0e} of JAX at three shapes.")
    if int8:
        log.info(f"Int8 against float32, on {len(inputs or ()):,} inputs: {words}.")
        if not level >= LEAST_AGREEMENT:
            log.warning("int8 changes this model's outputs; measure it with eval, or leave --int8 out.")


def _quantise(graph: Graph, file: Path) -> None:
    """Weights are rounded now, and activations as they arise, so no text is needed for calibration."""
    if graph.large:
        quantize_dynamic(
            file,
            file,
            nodes_to_quantize=graph.large,
            per_channel=True,
            reduce_range=True,  # With all eight bits, sums overflow on x86 processors without VNNI.
            extra_options={"MatMulConstBOnly": False},  # A tied head's matrix comes from a Transpose.
        )
