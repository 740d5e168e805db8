"""The files of an export, and the model that they stand for."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import onnx
import xxhash
from google.protobuf.message import DecodeError, Message

from mlm import files
from mlm.config.trust import check_trusted
from mlm.errors import UserError
from mlm.hub.contents import LastRun
from mlm.hub.loaded_model import ONNX_MANIFEST, LoadedModel
from mlm.hub.onnx.session import Session, output_names
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.temperature import LOG_SCALE, scale_of
from mlm.text.tokenizers import TOKENIZER_FILES, load_tokenizer

FORMAT_VERSION = 1
GRAPH = "model.onnx"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxModel(LoadedModel):
    """A model whose `weights` are empty, since its graph holds them."""

    is_onnx: ClassVar[bool] = True

    graph: bytes = dataclasses.field(repr=False)
    name: str  # Of the graph's file, for messages.

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(super().fingerprint.encode())
        digest.update(self.graph)
        return digest.hexdigest()

    def session(self, head: str) -> Session:
        if head not in self._sessions:
            model = _parse(self.graph, self.name)
            # Earlier int8 exports have this operator, which gives a batch and its padding one scale.
            unbatched = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node)
            self._sessions[head] = Session(self._graph_for(head, model), head, self.name, unbatched=unbatched)
        return self._sessions[head]

    @functools.cached_property
    def _sessions(self) -> dict[str, Session]:
        return {}

    def _graph_for(self, head: str, model: onnx.ModelProto) -> bytes:
        """ONNX Runtime would compute every output, asked for or not, so the others are cut off."""
        wanted = output_names(head)
        offered = [output.name for output in model.graph.output]
        if not set(wanted) <= set(offered):
            cure = "; export the original model with --task=embed" * (head == "embed")
            raise UserError(f"{self.name} has no output {wanted[0]}, only {', '.join(offered)}{cure}.")
        if offered == wanted:
            return self.graph
        _keep_only(model.graph, wanted)
        return model.SerializeToString()


def write_description(loaded: LoadedModel, head: str, directory: Path, *, int8: bool) -> None:
    """All but the graph. The first entries of the manifest are for programs that run it without mlm."""
    arch, spec = loaded.architecture, loaded.heads.get(head, HeadSpec(outputs=0))
    length = loaded.usual_length(head, spec)
    loaded.tokenizer.export(directory, max_length=length, token_types=arch.token_types > 1)
    manifest = {
        "format_version": FORMAT_VERSION,
        "head": head,
        "labels": spec.labels,
        "max_length": length,
        "prefix": spec.prefix,
        "document_prefix": spec.document_prefix,
        "score_activation": spec.score_activation,
        "int8": int8,
        "logit_scale": float(scale_of(loaded.weights[LOG_SCALE])) if LOG_SCALE in loaded.weights else None,
        "architecture": dataclasses.asdict(arch),
        "heads": {name: dataclasses.asdict(each) for name, each in loaded.heads.items()},
        "last_run": loaded.last_run and dataclasses.asdict(loaded.last_run),
    }
    files.write_json(directory / ONNX_MANIFEST, manifest)


def read_export(directory: Path, name: str) -> OnnxModel:
    """Reads a local `directory`, which messages call `name`."""
    for file in (directory / each for each in (GRAPH, ONNX_MANIFEST, *TOKENIZER_FILES)):
        if file.is_symlink() and not file.resolve().is_relative_to(directory.resolve()):
            raise UserError(f"{file} is a link that leads out of the export; put the file itself there.")
    description = _read_manifest(directory / ONNX_MANIFEST)
    check_trusted(name, description["architecture"], description["heads"])
    tokenizer = load_tokenizer(directory / "tokenizer.json")
    description["architecture"].check_vocabulary(tokenizer.size)
    with files.reading(directory / GRAPH):
        graph = (directory / GRAPH).read_bytes()
    return OnnxModel(**description, weights={}, tokenizer=tokenizer, graph=graph, name=f"{name}/{GRAPH}")


def _read_manifest(file: Path) -> dict[str, Any]:
    saved = files.read_json(file)
    try:
        if (version := saved["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{file} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
            )
        earlier = {"reading": sorted(saved.get("columns", {}).items())}  # Before heads held their own.
        return {
            "architecture": Architecture(**saved["architecture"]),
            "heads": {name: HeadSpec(**earlier | spec) for name, spec in saved["heads"].items()},
            "last_run": LastRun(**saved["last_run"]) if saved["last_run"] else None,
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error!r}); export the model again.") from error


def _parse(graph: bytes, name: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(graph)
    except DecodeError as error:
        raise UserError(f"{name} is cut short or damaged; copy or export it again.") from error
    if not model.graph.output:
        raise UserError(f"{name} holds no graph; copy or export it again.")
    if any(tensor.data_location == tensor.EXTERNAL for tensor in _tensors(model)):
        raise UserError(f"{name} keeps weights in other files, which are never read; export the model again.")
    return model


def _keep_only(graph: onnx.GraphProto, outputs: list[str]) -> None:
    """In place, as `onnx.utils.Extractor` would hold two more copies of the weights."""
    needed = set(outputs)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for named in (graph.output, graph.initializer, graph.value_info):
        for index in reversed(range(len(named))):
            if named[index].name not in needed:
                del named[index]


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: among the weights, in attributes, in subgraphs or in functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
