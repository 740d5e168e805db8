"""Prints rows as the first training steps will see them, and the shares measured over many more."""

import argparse
import json

import jax
import numpy as np

from mlm.cli.arguments import Parser
from mlm.cli.terminal import paint, printable
from mlm.config import TASK_LENGTHS, Config
from mlm.errors import UserError
from mlm.models.model import Weights
from mlm.objectives import Batch, ReplacedTokens
from mlm.objectives.terms import row_keys
from mlm.pipeline.packing import Rows
from mlm.pipeline.pairs import NO_PAIR, RANDOM
from mlm.text.tokenizers import Tokenizer
from mlm.training.experiment import Experiment

MEASURED_TOKENS = 200_000
COLOURS = {"masked": "red", "random": "yellow", "kept": "green", "cut": "red"}
LEGEND = {"masked": "[masked]", "random": "{original>random}", "kept": "<kept>", "cut": "[cut out]"}


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--rows", type=int, default=4, help="how many rows to print")
    parser.add_argument("--workdir", help="not used; accepted so that a training command can be pasted")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.rows <= 1_000:
        raise UserError(f"--rows={arguments.rows} must be between 0 and 1,000.")
    arguments.config.mesh.shards = arguments.config.mesh.tensor = None  # This may be a smaller machine.
    arguments.config.compute.attention = "plain"  # No kernel need be timed for this.
    if arguments.config.objective in TASK_LENGTHS:  # Before the experiment, which may embed a whole corpus.
        raise _corrupts_nothing(arguments.config)
    experiment = Experiment.of(arguments.config)
    if experiment.data.unit != "rows":
        raise _corrupts_nothing(experiment.config)
    if experiment.config.teacher and not (experiment.config.distil.soft or experiment.config.distil.hard):
        raise UserError("without distil.soft or distil.hard nothing is masked; `prepare` checks the text.")
    tokenizer = experiment.start.tokenizer
    rows = _first_rows(experiment, max(arguments.rows, MEASURED_TOKENS // experiment.config.data.length))
    fates, chosen = _fates(rows, tokenizer), rows["chosen"]
    text_tokens = int(tokenizer.is_text[rows["tokens"]].sum())
    shares = {"real": (rows["segments"] > 0).mean(), "chosen": chosen.sum() / max(text_tokens, 1)}
    shares |= {fate: flags.sum() / max(chosen.sum(), 1) for fate, flags in fates.items()}
    shares["span"] = chosen.sum() / max((chosen & ~np.roll(chosen, 1, axis=1)).sum(), 1)
    if "pair_label" in rows:
        paired = rows["pair_label"] != NO_PAIR
        shares["paired"] = paired.mean()
        shares["strangers"] = (rows["pair_label"] == RANDOM).sum() / max(paired.sum(), 1)
    if arguments.json:
        print(json.dumps({"tokens": text_tokens} | shares))
        return
    print(" ".join(paint(LEGEND[fate], COLOURS[fate]) for fate in fates), end="\n\n")
    shown = {name: values[: arguments.rows] for name, values in rows.items()}
    if isinstance(experiment.objective, ReplacedTokens) and arguments.rows:
        shown["sampled"] = _samples(experiment, experiment.objective, shown)
    for number in range(arguments.rows):
        fate_of = np.select([flags[number] for flags in fates.values()], list(fates), "")
        _print_row({name: values[number] for name, values in shown.items()}, fate_of, tokenizer)
    _print_shares(text_tokens, shares, experiment.config.masking)


def _fates(rows: Rows, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    chosen = rows["chosen"]
    if "target_segments" in rows:
        return {"cut": chosen}
    masked, kept = rows["inputs"] == tokenizer.special.mask, rows["inputs"] == rows["tokens"]
    return {"masked": chosen & masked, "random": chosen & ~masked & ~kept, "kept": chosen & kept}


def _samples(experiment: Experiment, objective: ReplacedTokens, rows: Rows) -> np.ndarray:
    """What the discriminator would see from the generator as the run begins."""

    def sample(weights: Weights, batch: Batch) -> jax.Array:
        generator = experiment.model_def.bind(weights).heads["generator"]
        logits = generator.logits(batch["inputs"], batch["segments"], batch["at"], None)
        return objective.replace(logits, batch)

    return np.asarray(jax.jit(sample)(experiment.first_weights(), rows))


def _print_row(row: Rows, fates: np.ndarray, tokenizer: Tokenizer) -> None:
    def line(tokens: np.ndarray, shown: np.ndarray, marks: np.ndarray) -> str:
        cells = zip(tokens.tolist(), shown.tolist(), marks, strict=True)
        return "".join(_render(tokenizer, *cell) for cell in cells).strip()

    tokens, has_decoder = row["tokens"], "target_segments" in row
    print(line(tokens, tokens if has_decoder else row["inputs"], fates))
    for side in ("inputs", "targets") if has_decoder else ():
        print(f"{side}:", line(row[side], row[side], np.full(len(row[side]), "")))
    if "sampled" in row:
        print("sampled:", line(tokens, row["sampled"], np.where(row["sampled"] != tokens, "random", "")))
    if (label := row.get("pair_label", NO_PAIR)) != NO_PAIR:
        print("The second text", "is from elsewhere." if label == RANDOM else "follows the first.")
    print()


def _print_shares(tokens: int, shares: dict[str, float], masking: Config) -> None:
    asked = {"chosen": masking.rate, "masked": masking.mask_share, "random": masking.random_share}
    asked["kept"] = abs(1 - masking.mask_share - masking.random_share)
    print(f"Over {tokens:,} tokens, in rows that are {shares['real']:.1%} full:")
    for name in filter(shares.__contains__, asked):
        print(f"  {name:<7}{shares[name]:6.1%}  (set: {asked[name]:.1%})")
    print(f"Chosen tokens come in runs of {shares['span']:.2f} on average.")
    if "paired" in shares:
        print(
            f"{shares['paired']:.1%} of the rows have a pair; {shares['strangers']:.1%} of those are random."
        )


def _corrupts_nothing(config: Config) -> UserError:
    return UserError(f"objective={config.objective} corrupts nothing; `prepare` checks its examples.")


def _first_rows(experiment: Experiment, count: int) -> Rows:
    batch, seed = experiment.config.train.batch, experiment.config.seed

    @jax.jit
    def corrupt(step: int, rows: Rows) -> Batch:
        return experiment.objective.corrupt_batch(row_keys(seed, step, np.arange(batch))[0], rows, 0.0)

    steps = range(max(1, -(-count // batch)))
    batches = [jax.device_get(corrupt(step, experiment.data.batches[step])) for step in steps]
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
    marked = {"random": f"{{{word}>{swap}}}", "kept": f"<{word}>"}.get(fate, f"[{word}]")
    return surface.removesuffix(word) + paint(marked, COLOURS[fate])
