"""Prints rows as the first training steps will see them, and the shares measured over many more."""

import argparse
import json

import jax
import numpy as np

from mlm.cli.arguments import Parser
from mlm.cli.terminal import paint, printable
from mlm.errors import UserError
from mlm.objectives.base import row_keys
from mlm.text.tokenizers import Tokenizer
from mlm.training.setup import Setup

MEASURED_TOKENS = 200_000
COLOURS = {"masked": "red", "random": "yellow", "kept": "green"}
LEGEND = {"masked": "[masked]", "random": "{original>random}", "kept": "<kept>"}


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--rows", type=int, default=4, help="how many rows to print")
    parser.add_argument("--workdir", help="not used; accepted so that a training command can be pasted")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.rows <= 1_000:
        raise UserError(f"--rows={arguments.rows} must be between 0 and 1,000.")
    setup = Setup.of(arguments.config)
    tokenizer, masking = setup.start.tokenizer, setup.config.masking
    rows = _first_rows(setup, max(arguments.rows, MEASURED_TOKENS // setup.config.data.length))
    chosen, masked, kept = (
        rows["chosen"],
        rows["inputs"] == tokenizer.special.mask,
        rows["inputs"] == rows["tokens"],
    )
    fates = {"masked": chosen & masked, "random": chosen & ~masked & ~kept, "kept": chosen & kept}
    text_tokens = int(tokenizer.is_text[rows["tokens"]].sum())
    shares = {"real": (rows["segments"] > 0).mean(), "chosen": chosen.sum() / max(text_tokens, 1)}
    shares |= {fate: flags.sum() / max(chosen.sum(), 1) for fate, flags in fates.items()}
    if arguments.json:
        print(json.dumps({"tokens": text_tokens} | shares))
        return
    print(" ".join(paint(LEGEND[fate], colour) for fate, colour in COLOURS.items()), end="\n\n")
    for row in range(arguments.rows):
        fate_of = np.select([flags[row] for flags in fates.values()], list(fates), "")
        cells = zip(rows["tokens"][row].tolist(), rows["inputs"][row].tolist(), fate_of, strict=True)
        print("".join(_render(tokenizer, *cell) for cell in cells).strip(), end="\n\n")
    asked = {"chosen": masking.rate, "masked": masking.mask_share, "random": masking.random_share}
    asked["kept"] = abs(1 - masking.mask_share - masking.random_share)
    print(f"Over {text_tokens:,} tokens, in rows that are {shares['real']:.1%} full:")
    for name, share in asked.items():
        print(f"  {name:<7}{shares[name]:6.1%}  (set: {share:.1%})")


def _first_rows(setup: Setup, count: int) -> dict[str, np.ndarray]:
    batch, corrupt = setup.config.train.batch, jax.jit(setup.objective.corrupt_batch)
    batches = [
        corrupt(row_keys(setup.config.seed, step, np.arange(batch))[0], setup.data.batches[step])
        for step in range(max(1, -(-count // batch)))
    ]
    return {name: np.concatenate([rows[name] for rows in batches]) for name in batches[0]}


def _render(tokenizer: Tokenizer, token: int, shown: int, fate: str) -> str:
    if token == tokenizer.special.pad:
        return ""
    if not tokenizer.is_text[token]:
        return " " + paint(printable(tokenizer.piece(token)), "dim")
    surface = printable(tokenizer.surface(token))
    if not fate:
        return surface
    word, swap = surface.lstrip(" "), printable(tokenizer.surface(shown)).strip()
    marked = {"masked": f"[{word}]", "random": f"{{{word}>{swap}}}", "kept": f"<{word}>"}[fate]
    return surface.removesuffix(word) + paint(marked, COLOURS[fate])
