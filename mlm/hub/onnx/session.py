"""Runs one head of a graph in ONNX Runtime."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from mlm.errors import UserError
from mlm.pipeline.items import Item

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
def blaming(name: str) -> Iterator[None]:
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
        if len(items) == 1:
            return self.batch(items)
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
        with blaming(self._name):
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
        with blaming(self._name):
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
