"""The peers of `benchmarks.inference`: a classifier in PyTorch, and as `torch.onnx.export` writes it."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlm import files
from mlm.hub.tensors import find_weights, shards_of


def size_of(directory: Path) -> int:
    return sum(file.stat().st_size for file in shards_of(find_weights(directory)))


def _load(directory: Path) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(directory).eval()
    return model, AutoTokenizer.from_pretrained(directory)


def export(directory: Path, out: Path, *, int8: bool, script: bool) -> None:
    """With `int8`, ONNX Runtime's own tool quantises it, with one scale for a batch's activations."""
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic

    model, tokenizer = _load(directory)
    example = tokenizer(["A first text.", "And a longer second one."], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    with files.atomically(out) as draft, contextlib.redirect_stdout(sys.stderr):
        tokenizer.save_pretrained(draft)
        model.config.save_pretrained(draft)
        torch.onnx.export(
            model,
            kwargs={name: example[name] for name in names},
            f=(file := draft / "model.onnx"),
            input_names=names,
            output_names=["logits"],
            dynamo=not script,
            external_data=False,
            **{"dynamic_axes" if script else "dynamic_shapes": axes},
        )
        if int8:
            graph = onnx.load(file)
            graph.graph.ClearField(
                "value_info"
            )  # The quantiser turns some weights, and trips over their shapes.
            quantize_dynamic(graph, file, per_channel=True, reduce_range=True)


def classifier(directory: Path, batch: int, *, onnx: bool) -> Callable[[list[str]], list[str]]:
    """Both use `tokenizers` directly, which is quicker than going through transformers."""
    if onnx:
        import onnxruntime
        from tokenizers import Tokenizer

        session = onnxruntime.InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        labels = {
            int(n): name
            for n, name in json.loads((directory / "config.json").read_text())["id2label"].items()
        }

        def logits(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
            return session.run(None, {"input_ids": ids, "attention_mask": mask})[0]
    else:
        import torch

        model, wrapped = _load(directory)
        tokenizer, labels = wrapped.backend_tokenizer, model.config.id2label

        @torch.inference_mode()
        def logits(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
            return model(torch.from_numpy(ids), attention_mask=torch.from_numpy(mask)).logits.numpy()

    tokenizer.no_padding()
    tokenizer.enable_truncation(512)

    def classify(texts: list[str]) -> list[str]:
        rows, found = [row.ids for row in tokenizer.encode_batch_fast(texts)], {}
        order = sorted(range(len(rows)), key=lambda number: -len(rows[number]))
        for start in range(0, len(order), batch):
            numbers = order[start : start + batch]
            ids, mask = np.zeros((2, len(numbers), len(rows[numbers[0]])), np.int64)
            for place, row in enumerate(rows[number] for number in numbers):
                ids[place, : len(row)], mask[place, : len(row)] = row, 1
            found.update(zip(numbers, logits(ids, mask).argmax(axis=1).tolist(), strict=True))
        return [labels[found[number]] for number in range(len(rows))]

    return classify
