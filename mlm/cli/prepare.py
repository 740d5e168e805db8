"""Makes the tokenizer and token stores that training with the same flags will find in the cache."""

import argparse
import dataclasses
import json

from mlm.cli.arguments import Parser
from mlm.config import is_task
from mlm.console import log
from mlm.training.setups import set_up


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--workdir", help="not used; accepted so that a training command can be pasted")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    arguments.config.mesh.shards = arguments.config.mesh.tensor = None  # This may be a smaller machine.
    data = (setup := set_up(arguments.config)).data
    log.info(data.describe())
    if is_task(setup.config):  # Its examples have now been checked, and need no store.
        if arguments.json:
            print(json.dumps(data.sizes))
        return
    for source in data.sources if arguments.json else []:
        facts = {"rows": len(source.rows), "store": str(source.rows.store.directory)}
        name = {"source": source.name} if source.name else {}
        print(json.dumps(name | dataclasses.asdict(source.rows.store.report) | facts))
