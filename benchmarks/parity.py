"""Compares published models with PyTorch transformers, and ends with status 1 if outputs differ.

    python -m benchmarks.parity [--only=outputs|start] [MODEL ...]

`outputs` compares ids, logits, gradients and answers in float32. `start` times a whole `fill` command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import mlm
from mlm.console import log
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.generate import Generator
from mlm.inference.pretrained import Pretrained
from mlm.text.tokenizers import MASK
from tests.hub import peer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS
from tests.text.tokenizers.huggingface_test import HUB_MODELS

TOLERANCE = 1e-3
# The first reaches past a local window of ModernBERT and the last bucket of T5.
DOCUMENTS = (
    "The ferry left an hour late because fog lay over the harbour. Most passengers stayed below, where the "
    "café sold tea and stale rolls, but a surveyor from Malmö went on deck to watch the buoys slide past. "
    "She had crossed this strait 214 times, always with the same battered case of instruments, and she knew "
    "where the sandbanks had moved since the charts were printed. When the engines slowed near the second "
    "lighthouse, she told the mate that he would find deeper water forty metres to the north. He laughed, "
    "checked the echo sounder, stopped laughing, and turned the wheel. They reached the island before noon, "
    "and nobody below ever learned how close they had come to spending the night aground.",
    "Der Zug nach Köln fällt heute aus; 请在三号站台等候。",
    "Yes, it works!",
)
QUERIES = (
    "The capital of France is [MASK].",
    "[MASK] is the best medicine, my grandmother used to say.",
    "She put the [MASK] in the oven and waited for an [MASK].",
    "Wir fahren morgen mit dem [MASK] nach Berlin.",
)
PROMPTS = (
    "translate English to German: The ferry left an hour late.",
    "translate English to French: Where is the nearest pharmacy?",
    "Answer the question: what do bees make?",
    f"summarize: {DOCUMENTS[0]}",
)
BEAMS, MAX_TOKENS = 4, 32

# A child's peak memory starts from its parent's, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_PEER_FILL = """
import sys, transformers
fill = transformers.pipeline("fill-mask", sys.argv[1], device="cpu")
print(fill(sys.argv[2].replace("[MASK]", fill.tokenizer.mask_token)))
"""


def logit_gaps(loaded: LoadedModel, model: Any, tokenizer: Any) -> peer.Gaps:
    documents = [np.array(tokenizer.encode(text)) for text in DOCUMENTS]
    if loaded.architecture.decoder_layers:
        return peer.compare(loaded, model, documents, [row[-24:] for row in documents])
    chosen = [np.arange(len(row)) % 7 == 2 for row in documents]
    pairs = list(zip(chosen, documents, strict=True))
    masked = [np.where(flags, tokenizer.mask_token_id, row) for flags, row in pairs]
    return peer.compare(loaded, model, masked, [np.where(flags, row, peer.IGNORED) for flags, row in pairs])


def same_ids(loaded: LoadedModel, tokenizer: Any) -> list[bool]:
    return [
        loaded.tokenizer.encode(text).ids == tokenizer.encode(text, add_special_tokens=False)
        for text in (*AWKWARD_TEXTS, *DOCUMENTS)
    ]


def same_top_five(ours: Pretrained, model: Any, tokenizer: Any) -> list[bool]:
    pipeline, same = transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device="cpu"), []
    for query in QUERIES:
        answer = pipeline(query.replace(MASK, tokenizer.mask_token))
        blanks = answer if query.count(MASK) > 1 else [answer]
        for found, expected in zip(ours.fill(query), blanks, strict=True):
            same.append([each.id for each in found] == [each["token"] for each in expected])
    return same


def same_generations(loaded: LoadedModel, model: Any, tokenizer: Any) -> list[bool]:
    generator, same = Generator(loaded), []
    for beams in (1, BEAMS):
        inputs = tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
        expected = model.generate(**inputs, num_beams=beams, max_new_tokens=MAX_TOKENS)[:, 1:].tolist()
        found = generator.generate_ids(tokenizer(list(PROMPTS)).input_ids, beams=beams, max_tokens=MAX_TOKENS)
        for ids, wanted in zip(found, expected, strict=True):
            end = wanted.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in wanted else None
            same.append(ids == wanted[:end])
    return same


def compare_outputs(name: str) -> bool:
    ours, tokenizer = mlm.load(name), transformers.AutoTokenizer.from_pretrained(name)
    generates = ours.architecture.decoder_layers > 0
    auto_class = transformers.AutoModelForSeq2SeqLM if generates else transformers.AutoModelForMaskedLM
    model = auto_class.from_pretrained(name, dtype="float32").eval()
    gaps = list(vars(logit_gaps(ours.loaded, model, tokenizer)).values())
    checks = [
        same_ids(ours.loaded, tokenizer),
        same_generations(ours.loaded, model, tokenizer)
        if generates
        else same_top_five(ours, model, tokenizer),
    ]
    print_row([f"`{name}`", *(f"{gap:.1e}" for gap in gaps), *(f"{sum(c)} of {len(c)}" for c in checks)])
    return all(gap < TOLERANCE for gap in gaps) and all(map(all, checks))


def measure(*arguments: str) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a Python command, with no compiled program cached."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _MEASURE, sys.executable, *arguments]
        seconds, peak = subprocess.check_output(command, env=os.environ | {"MLM_CACHE": cache}).split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def compare_start(name: str) -> None:
    loaded = mlm.load(name).loaded
    if "masked_lm" not in loaded.heads:
        return
    size = sum(weight.nbytes for weight in loaded.weights.values())
    del loaded
    _, loading = measure("-c", "import sys, mlm; mlm.load(sys.argv[1])", name)
    ours = measure(os.fspath(Path(__file__).parents[1] / "main.py"), "fill", f"--model={name}", QUERIES[0])
    theirs = measure("-c", _PEER_FILL, name, QUERIES[0])
    answers = [f"{seconds:.1f} s, {peak / 1e6:,.0f} MB" for seconds, peak in (ours, theirs)]
    print_row([f"`{name}`", f"{size / 1e6:,.0f} MB", f"{loading / size:.2f}", *answers])


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("models", nargs="*", default=HUB_MODELS, help="hub names or directories")
    parser.add_argument("--only", choices=["outputs", "start"])
    arguments = parser.parse_args()
    log.setLevel("ERROR")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Beside transformers {transformers.__version__}, on {os.cpu_count()} cores.")
    differing = []
    if arguments.only != "start":
        print_header(["Model", "Padded", "Packed", "Loss", "Gradients", "Same ids", "Same answers"])
        differing = [name for name in arguments.models if not compare_outputs(name)]
    if arguments.only != "outputs":
        print_header(["Model", "Weights", "Loading peak / weights", "`fill`", "Transformers' pipeline"])
        for name in arguments.models:
            compare_start(name)
    if differing:
        sys.exit(f"These differ from transformers: {', '.join(differing)}.")


if __name__ == "__main__":
    main()
