"""Trains several variants at an equal budget over several seeds, and prints their ranking."""

import argparse
import itertools
import math
import re
import shlex
import textwrap
from collections.abc import Sequence

from mlm.analysis.compare.comparison import DEFAULT_WORKDIR, MAX_RUNS, PROBE_STEPS, compare, with_objective
from mlm.analysis.ranking import Comparison
from mlm.analysis.report.charts import compact
from mlm.cli import program
from mlm.cli.arguments import Parser
from mlm.cli.terminal import aligned, as_json, printable
from mlm.config import BUDGETS, Config, load_config, override
from mlm.console import log
from mlm.errors import UserError
from mlm.text.readers.cells import split_names

_SETTING = re.compile(r"([\w.]+)=(.*)", re.DOTALL)
WIDTH = 80


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "recipes", nargs="+", metavar="CONFIG", help="CONFIG[:SIZE], then any KEY=VALUE that are its own"
    )
    parser.add_argument(
        "--objectives", default="", metavar="A,B", help="vary the objective alone, as masked_lm,electra"
    )
    parser.add_argument(
        "--vary", action="append", default=[], metavar="KEY=A,B", help="try each value with each config"
    )
    for kind in ("flops", "tokens", "minutes"):
        parser.add_argument(f"--{kind}", type=float, help="the budget of each run; give one of the three")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each variant; by default 3")
    parser.add_argument("--pairs", help="minimal pairs to score, as for `score`")
    parser.add_argument("--probes", help="a folder of tasks to fine-tune on, as for `suite`")
    parser.add_argument("--tasks", default="", help="comma-separated sub-folders of it; by default all")
    parser.add_argument("--probe_steps", type=int, default=PROBE_STEPS, help="by default %(default)s")
    parser.add_argument("--workdir", default=str(DEFAULT_WORKDIR), help="by default %(default)s")
    parser.add_settings()
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    configs = _configs(arguments)
    passed = ("workdir", "flops", "tokens", "minutes", "seeds", "pairs", "probes", "probe_steps")
    options = {name: getattr(arguments, name) for name in passed}
    comparison = compare(configs, tasks=split_names(arguments.tasks), **options)
    print(as_json(comparison) if arguments.json else described(comparison))
    log.info(f"\nSee the curves with `{program()} report {shlex.quote(arguments.workdir)}`.")


def _configs(arguments: argparse.Namespace) -> dict[str, Config]:
    configs, common, recipes = {}, arguments.settings, _recipes(arguments.recipes)
    grid = itertools.product(recipes, split_names(arguments.objectives) or [""], _variations(arguments.vary))
    for (source, settings), objective, varied in grid:
        own = settings | varied
        if budgets := (own.keys() | common.keys()) & {f"train.{kind}" for kind in BUDGETS}:
            raise UserError(
                f"all runs have one budget; in place of {min(budgets)}, give --tokens or the like."
            )
        if shared := [key for key in own if key == "seed" or key.startswith("tokenizer.")]:
            raise UserError(f"all variants share {shared[0]}; set it with --config.{shared[0]}=VALUE.")
        words = [re.sub(r"^configs/|\.py(?=:|$)", "", source), *map("=".join, own.items()), objective]
        if objective and len(recipes) == 1:
            words = [objective, *map("=".join, varied.items())]
        if (name := " ".join(words).strip()) in configs:
            raise UserError(f"{name} is named twice; drop one.")
        configs[name] = with_objective(load_config(source), objective) if objective else load_config(source)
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
    """Lays out how the variants differ and then their ranking, with numbers for names that would not fit."""
    results = comparison.table()
    names = [*results, *comparison.diverged]
    columns = [key for key in comparison.rankings if not ("/" in key and "probes" in comparison.rankings)]
    costs = {"tokens": "tokens", "flops": "FLOPs", "minutes": "minutes"}

    def ranking(labels: Sequence[str]) -> str:
        rows = [
            [label, *(compact(comparison.costs[name][k]) for k in costs), *(cells[k] for k in columns)]
            for label, (name, cells) in zip(labels, results.items(), strict=False)
        ]
        return aligned([["Variant", *costs.values(), *columns], *rows])

    def differences(labels: Sequence[str], part: slice) -> str:
        rows = [[key, *(str(of[name]) for name in names[part])] for key, of in comparison.differences.items()]
        return aligned([["Settings that differ", *labels[part]], *rows])

    def fits(table: str) -> bool:
        return max(map(len, table.splitlines())) <= WIDTH

    labels, parts = names, []
    if not (fits(ranking(names)) and fits(differences(names, slice(None)))):
        labels = [f"#{number}" for number, _ in enumerate(names, 1)]
        parts.append(aligned(list(zip(labels, names, strict=True)), names=2))
    for count in range(len(names), 0, -1):  # As many variants side by side as there is room for.
        blocks = [differences(labels, slice(at, at + count)) for at in range(0, len(names), count)]
        if all(map(fits, blocks)):
            break
    notes = "\n".join(textwrap.fill(printable(note), WIDTH) for note in comparison.notes())
    return "\n\n".join([*parts, *(blocks if comparison.differences else []), ranking(labels), notes])
