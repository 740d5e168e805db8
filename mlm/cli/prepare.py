"""Makes the tokenizer and token stores that training with the same flags will find in the cache."""

import argparse
import json

from mlm.cli.arguments import Parser
from mlm.console import log
from mlm.runtime.mesh import Mesh
from mlm.training.experiment import find_maker
from mlm.training.init import starting_model


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--workdir", help="not used; accepted so that a training command can be pasted")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    arguments.config.mesh.shards = arguments.config.mesh.tensor = None  # This may be a smaller machine.
    config, maker = find_maker(arguments.config)
    source, mesh = maker.read_data(config), Mesh()
    config, start, _ = starting_model(config, maker, source, mesh)
    data = maker.create(config, start, source, mesh.device).dataset(source, start, mesh)
    log.info(data.describe())
    for report in data.reports() if arguments.json else []:
        print(json.dumps(report))
