"""Trains several recipes at an equal budget over several seeds, and prints their rankings."""

import argparse
import dataclasses
import itertools
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence

from mlm.analysis.compare.comparison import DEFAULT_WORKDIR, MAX_RUNS, PROBE_STEPS, Comparison, compare
from mlm.analysis.compare.ranking import Standing
from mlm.cli import program
from mlm.cli.arguments import Parser
from mlm.cli.tables import aligned
from mlm.cli.terminal import printable
from mlm.config import BUDGETS, Config, load_config, override
from mlm.console import log
from mlm.errors import UserError
from mlm.runtime.process import cache_compilations
from mlm.text.readers.cells import split_names

_SETTING = re.compile(r"([\w.]+)=(.*)", re.DOTALL)
_TITLES = {"loss": "Held-out loss", "pairs": "Minimal pairs", "probes": "Mean of the probes"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "recipes", nargs="+", metavar="CONFIG", help="CONFIG[:SIZE], then any KEY=VALUE that are its own"
    )
    parser.add_argument(
        "--vary", action="append", default=[], metavar="KEY=A,B", help="try each value with each config"
    )
    for kind in ("flops", "tokens", "minutes"):
        parser.add_argument(f"--{kind}", type=float, help="the budget of each run; give one of the three")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each recipe; by default 3")
    parser.add_argument("--pairs", help="minimal pairs to score, as for `score`")
    parser.add_argument("--probes", help="a folder of tasks to fine-tune on, as for `suite`")
    parser.add_argument("--tasks", default="", help="comma-separated sub-folders of it; by default all")
    parser.add_argument("--probe_steps", type=int, default=PROBE_STEPS, help="by default %(default)s")
    parser.add_argument("--workdir", default=str(DEFAULT_WORKDIR), help="by default %(default)s")
    parser.add_settings()
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    configs = _configs(arguments.recipes, arguments.vary, arguments.settings)
    cache_compilations()
    options = ("flops", "tokens", "minutes", "seeds", "pairs", "probes", "probe_steps")
    comparison = compare(
        configs,
        arguments.workdir,
        tasks=split_names(arguments.tasks),
        **{name: getattr(arguments, name) for name in options},
    )
    print(json.dumps(dataclasses.asdict(comparison)) if arguments.json else described(comparison))
    log.info(f"\nSee the curves with `{program()} report {shlex.quote(arguments.workdir)}`.")


def _configs(
    words: Sequence[str], vary: Sequence[str], common: Mapping[str, str | None]
) -> dict[str, Config]:
    configs = {}
    for (source, own), varied in itertools.product(_recipes(words), _variations(vary)):
        own = own | varied
        if budgets := (own.keys() | common.keys()) & {f"train.{kind}" for kind in BUDGETS}:
            raise UserError(
                f"all runs have one budget; in place of {min(budgets)}, give --tokens or the like."
            )
        if shared := [key for key in own if key == "seed" or key.startswith("tokenizer.")]:
            raise UserError(f"all recipes share {shared[0]}; set it with --config.{shared[0]}=VALUE.")
        short = re.sub(r"^configs/|\.py(?=:|$)", "", source)
        if (name := " ".join([short, *(f"{key}={value}" for key, value in own.items())])) in configs:
            raise UserError(f"{name} is named twice; drop one.")
        configs[name] = load_config(source)
        override(configs[name], {**common, **own})
    return configs


def _recipes(words: Sequence[str]) -> list[tuple[str, dict[str, str]]]:
    """
    >>> _recipes(["bert", "electra:tiny", "masking.rate=0.3"])
    [('bert', {}), ('electra:tiny', {'masking.rate': '0.3'})]
    """
    recipes: list[tuple[str, dict[str, str]]] = []
    for word in words:
        if not (setting := _SETTING.fullmatch(word)):
            recipes.append((word, {}))
        elif recipes:
            recipes[-1][1][setting[1]] = setting[2]
        else:
            raise UserError(f"{word} follows no config; put one before it, such as mlm_base:tiny.")
    return recipes


def _variations(vary: Sequence[str]) -> list[dict[str, str]]:
    choices: dict[str, list[str]] = {}
    for typed in vary:
        if not ((setting := _SETTING.fullmatch(typed)) and (values := split_names(setting[2]))):
            raise UserError(
                f"--vary={typed} must be a key and its values, as in --vary=masking.rate=0.15,0.3."
            )
        choices.setdefault(setting[1], []).extend(values)
    if math.prod(map(len, choices.values())) > MAX_RUNS:
        raise UserError(f"--vary makes over {MAX_RUNS:,} combinations; give fewer values.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def described(comparison: Comparison) -> str:
    costs = [
        [printable(name), f"{cost['steps']:,}", *(f"{cost[k]:.3g}" for k in ("tokens", "flops", "minutes"))]
        for name, cost in comparison.costs.items()
    ]
    parts = [aligned([["Each run", "steps", "tokens", "FLOPs", "minutes"], *costs])]
    for evaluator, standings in comparison.rankings.items():
        lines = [_ranking(evaluator, standings)]
        if missing := [name for name in comparison.costs if name not in {each.name for each in standings}]:
            lines.append(f"Not measured, for want of a masked-LM head: {printable(', '.join(missing))}.")
        parts.append("\n".join([*lines, *_verdict(standings)]))
    if comparison.diverged:
        parts.append(f"Diverged, and so not ranked: {printable(', '.join(comparison.diverged))}.")
    return "\n\n".join(parts)


def _ranking(evaluator: str, standings: Sequence[Standing]) -> str:
    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:.4f}" if evaluator == "loss" else f"{100 * value:.1f}"

    ranks = {each.name: str(rank) for rank, each in enumerate(standings, 1)}
    title = _TITLES.get(evaluator, printable(evaluator.replace("probe/", "Probe ", 1)))
    rows = [
        [
            f"{ranks[each.name]}. {printable(each.name)}",
            *map(cell, (each.mean, each.deviation)),
            ", ".join(ranks[name] for name in each.within_spread_of) or "-",
        ]
        for each in standings
    ]
    return aligned([[title, "mean", "sd", "within the spread of"], *rows])


def _verdict(standings: Sequence[Standing]) -> list[str]:
    if len(standings) < 2:
        return []
    if standings[0].deviation is None:
        return ["One seed has no spread, so this order may be chance."]
    if rivals := standings[0].within_spread_of:
        return [f"The lead over {printable(', '.join(rivals))} is within the spread of seeds."]
    return ["The lead is beyond the spread of seeds."]
