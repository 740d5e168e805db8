"""Opens an export, and runs its heads in ONNX Runtime."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import onnxruntime
import xxhash
from google.protobuf.message import DecodeError, Message

from mlm import files
from mlm.config.trust import check_trusted
from mlm.errors import UserError
from mlm.hub.loaded_model import ONNX_MANIFEST, LastRun, LoadedModel
from mlm.models.architecture import Architecture, HeadSpec
from mlm.pipeline.items import Item
from mlm.text.tokenizers import TOKENIZER_FILES, load_tokenizer

FORMAT_VERSION = 1
GRAPH = "model.onnx"
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"

_OUTPUTS = {"embed": ["sentence_embedding"], "answer": ["start_logits", "end_logits"]}
_TOKENS_AT_ONCE = 512  # More would leave a CPU's cache.
_MAX_PADDING = 0.2  # As a share of a batch's longest item.
_ALL_CORES = 0
_ONLY_FATAL = 4  # Other errors arrive as exceptions too.


def output_names(head: str) -> list[str]:
    """The names of a head's outputs in the graph."""
    return _OUTPUTS.get(head, ["logits"])


def padded(items: Sequence[Item]) -> dict[str, np.ndarray]:
    """A row for each item, under the names of the graph's inputs. Masked tokens may have any id."""
    ids, mask, types = np.zeros((3, len(items), max(len(item.tokens) for item in items)), np.int64)
    for row, item in enumerate(items):
        end = len(item.tokens)
        ids[row, :end], mask[row, :end], types[row, item.second or end : end] = item.tokens, 1, 1
    return {IDS: ids, MASK: mask, TYPES: types}


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Turns an error of ONNX Runtime into a message that names the graph."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no other class in common.
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"ONNX Runtime cannot run {name}: {reason:.300}.") from error


class Session:
    def __init__(self, graph: bytes, head: str, name: str, *, unbatched: bool = False) -> None:
        """`name` is the graph's in messages. If `unbatched`, each item is run by itself."""
        self._graph, self._head, self._name, self._unbatched = graph, head, name, unbatched
        self.other_inputs: dict[str, np.ndarray] = {}
        self._runtime = functools.cache(self._start)

    def __call__(self, items: Sequence[Item]) -> list[np.ndarray]:
        """The head's output for each of `items`, in their order: [outputs], or [tokens, outputs]."""
        results = dict(self.stream(items))
        return [results[number] for number in range(len(items))]

    def stream(self, items: Sequence[Item]) -> Iterator[tuple[int, np.ndarray]]:
        """Each item's number and output, longest first, so that a batch needs little padding."""
        sizes = [len(item.tokens) for item in items]
        batches = [[number] for number in range(len(items))] if self._unbatched else list(_batches(sizes))
        cores = _cores()
        groups = ([items[number] for number in numbers] for numbers in batches)
        # Long rows and a vocabulary's logits would take too much memory on every core at once.
        if len(batches) < 2 * cores or max(sizes) > _TOKENS_AT_ONCE or self._head == "masked_lm":
            outputs: Iterable[list[np.ndarray]] = map(self.batch, groups)
        else:  # Cores that each have a batch to themselves never wait for one another.
            self._runtime(1)  # Before the threads, or each would start its own.
            with ThreadPoolExecutor(cores) as pool:
                outputs = list(pool.map(functools.partial(self.batch, threads=1), groups))
        return zip(itertools.chain(*batches), itertools.chain.from_iterable(outputs), strict=True)

    def batch(self, items: Sequence[Item], threads: int = _ALL_CORES) -> list[np.ndarray]:
        """Runs `items` as one padded batch, and gives each one's output."""
        rows, (runtime, inputs) = padded(items) | self.other_inputs, self._runtime(threads)
        with _blaming(self._name):
            outputs = runtime.run(output_names(self._head), {name: rows[name] for name in inputs})
        result = np.stack(outputs, axis=-1) if self._head in ("answer", "replaced") else outputs[0]
        if result.ndim == 2:
            return list(result)
        return [row[: len(item.tokens)] for row, item in zip(result, items, strict=True)]

    def _start(self, threads: int) -> tuple[onnxruntime.InferenceSession, list[str]]:
        # The variable comes too late for a runtime that was imported earlier, and some builds ignore it.
        if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
            onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, threads
        with _blaming(self._name):
            runtime = onnxruntime.InferenceSession(
                self._graph, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        return runtime, [each.name for each in runtime.get_inputs()]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(sizes: Sequence[int]) -> Iterator[list[int]]:
    """
    >>> list(_batches([10, 200, 9, 210, 205]))
    [[3, 4], [1], [0, 2]]
    """
    batch: list[int] = []
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        longest = sizes[batch[0]] if batch else 0
        if (len(batch) + 1) * longest > _TOKENS_AT_ONCE or sizes[number] < (1 - _MAX_PADDING) * longest:
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxModel(LoadedModel):
    """A model whose `weights` are empty, since its graph holds them."""

    is_onnx: ClassVar[bool] = True

    graph: bytes = dataclasses.field(repr=False)
    name: str  # Of the graph's file, for messages.
    _sessions: dict[str, Session] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(super().fingerprint.encode())
        digest.update(self.graph)
        return digest.hexdigest()

    def session(self, head: str) -> Session:
        if head not in self._sessions:
            self._sessions[head] = self._open(head)
        return self._sessions[head]

    def _open(self, head: str) -> Session:
        model, wanted = _parse(self.graph, self.name), output_names(head)
        offered = [output.name for output in model.graph.output]
        if not set(wanted) <= set(offered):
            cure = "; export the original model with --task=embed" * (head == "embed")
            raise UserError(f"{self.name} has no output {wanted[0]}, only {', '.join(offered)}{cure}.")
        # Earlier int8 exports have this operator, which gives a batch and its padding one scale.
        unbatched = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node)
        graph = self.graph if offered == wanted else _pruned(model, wanted)
        return Session(graph, head, self.name, unbatched=unbatched)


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


def _pruned(model: onnx.ModelProto, outputs: list[str]) -> bytes:
    """ONNX Runtime would compute every output, asked for or not, so the others are cut off."""
    # In place, as `onnx.utils.Extractor` would hold two more copies of the weights.
    graph, needed = model.graph, set(outputs)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for named in (graph.output, graph.initializer, graph.value_info):
        for index in reversed(range(len(named))):
            if named[index].name not in needed:
                del named[index]
    return model.SerializeToString()


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: among the weights, in attributes, in subgraphs or in functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
