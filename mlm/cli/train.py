"""Trains, and after a demonstration shows what was learnt."""

import argparse
import shlex
from pathlib import Path

import jax

import mlm
from mlm.cli import program
from mlm.cli.arguments import Parser
from mlm.cli.fill import print_candidates
from mlm.config import TEACHERS_OBJECTIVE, is_demonstration
from mlm.config.loading import split_size
from mlm.console import log
from mlm.training import run as training
from mlm.workdir.directory import Workdir

BLANKS = (
    "Return the number [MASK] elements in the array.",
    "The two arrays must have the [MASK] shape.",
    "See the documentation for more [MASK].",
    "This function can be [MASK] to compute the mean.",
    "The default [MASK] is zero.",
)


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument(
        "--workdir", help="where the run is kept, on disk or at gs://; by default under runs/"
    )
    parser.add_argument("--extend", action="store_true", help="go on from a finished run, to a larger budget")


def run(arguments: argparse.Namespace) -> None:
    workdir = training.run(arguments.config, arguments.workdir, extend=arguments.extend)
    if jax.process_index() != 0:
        return
    record = Workdir(workdir).record()
    has_code = record.architecture.has_custom_block or any(head.task for head in record.heads.values())
    model = shlex.quote(str(workdir)) + " --trust-code" * has_code
    if record.unit == "examples":
        use = "search" if "embed" in record.trained else "predict"
        log.info(f"Use it with `{program()} {use} --model={model} ...`; measure it with `eval`.")
    elif is_demonstration(arguments.config) and not arguments.config.teacher:
        _show_off(workdir, model, arguments.config_name, arguments.config.objective == TEACHERS_OBJECTIVE)


def _show_off(workdir: Path, named: str, config_name: str, distils: bool) -> None:
    model = mlm.load(workdir)
    if model.loaded.heads.keys() & {"masked_lm", "generator", "generate"}:
        for text in BLANKS:
            print_candidates(text, model.fill(text, top=3))
    config = shlex.quote(split_size(config_name)[0])
    own = (
        f"Distil a model of your own:\n  {program()} --config={config} --config.teacher=MODEL"
        if distils
        else "Train on your own text (without :tiny it is base size, which wants a GPU):\n"
        f"  {program()} --config={config}:tiny"
    )
    log.info(
        f"\nFill your own blanks:\n  {program()} fill --model={named} '{BLANKS[-1]}'\n"
        f"{own} --config.data.train='text/*.txt' --config.train.minutes=10"
    )
