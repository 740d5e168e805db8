"""Fine-tunes a model on a folder of tasks, and prints the table."""

import argparse

from mlm.analysis.ranking import Spread
from mlm.analysis.suite import Results, suite
from mlm.cli.arguments import Parser
from mlm.cli.terminal import aligned, as_json
from mlm.errors import UserError
from mlm.text.readers.cells import split_names


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("--data", required=True, help="a folder whose sub-folders hold train and dev files")
    parser.add_argument("--tasks", default="", help="comma-separated sub-folders; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each task; by default 3")
    parser.add_argument("--workdir", help="where the metrics are kept; by default under runs/")
    parser.add_argument("--keep", action="store_true", help="keep each run's checkpoints")
    parser.add_config(default="classify")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if arguments.config.init not in ("", arguments.model):
        raise UserError(f"--model and init={arguments.config.init} name two models; leave init out.")
    arguments.config.init = arguments.model
    options = {"tasks": split_names(arguments.tasks), "seeds": arguments.seeds, "keep": arguments.keep}
    results = suite(arguments.config, arguments.data, arguments.workdir, **options)
    print(as_json(results) if arguments.json else table(results))


def table(results: Results) -> str:
    """Lays out the results, in points out of 100."""

    def cells(spread: Spread) -> list[str]:
        points = (spread.mean, spread.deviation, *spread.values)
        return ["-" if value is None else f"{100 * value:.1f}" for value in points]

    rows = [["task", "metric", "mean", "sd", *(f"seed {seed}" for seed in results.seeds)]]
    for task, metrics in results.tasks.items():
        rows += [[task, name, *cells(spread)] for name, spread in metrics.items()]
    rows.append(["average", "", *cells(results.average)])
    return aligned(rows, names=2)
