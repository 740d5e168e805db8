"""The command line: one small module per verb, each with `add_arguments` and `run`."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from absl import app

from mlm.cli import global_flags
from mlm.cli.arguments import Parser
from mlm.config.trust import trusting
from mlm.errors import Stopped, UserError, suggest
from mlm.plugins import is_users_fault
from mlm.runtime import process
from mlm.text.cache import sweep_cache

VERBS = {
    "train": "train the model that --config describes; the verb may be left out",
    "prepare": "tokenize a config's text ahead of training",
    "show": "print a config's corrupted rows, and the measured shares",
    "tokenizer": "train a tokenizer, or see how one splits a text",
    "fill": "list candidates for each [MASK] in a text",
    "score": "give sentences' pseudo-log-likelihood, or the accuracy on minimal pairs",
    "predict": "give the labels, tags, answers or text that a model finds for each input",
    "eval": "measure a model on some text or examples",
    "embed": "write a vector for each text",
    "search": "find the texts of a corpus that are nearest to a query",
    "suite": "fine-tune on a folder of tasks over several seeds, and print the table",
    "compare": "train variants at an equal budget over several seeds, and rank them",
    "report": "write one HTML page about some runs",
    "plan": "say what a config would cost on a named device, without training",
    "export": "write a model for transformers or ONNX Runtime",
    "cache": "list what the cache holds, or prune it",
}
_WITHOUT_STEPS = ("prepare", "show", "tokenizer", "plan", "export", "cache")


def main() -> None:
    """Runs the command line, and exits with its status."""
    process.allow_many_files()
    process.collect_garbage_seldom()
    sys.unraisablehook = _hide_late_callbacks
    if isinstance(sys.stdout, io.TextIOWrapper):  # Tokens and queries hold characters of any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app.run(run, flags_parser=global_flags.parse)
    except UserError as error:
        sys.exit(_refuse(error))
    finally:
        gc.freeze()  # On its way out, Python would spend a second searching for garbage once more.


def _refuse(error: Exception) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 2


def _hide_late_callbacks(unraisable: "sys.UnraisableHookArgs") -> None:
    """Once a save has failed, TensorStore's other writes report to an event loop that is gone."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def run(arguments: Sequence[str]) -> int:
    """Carries out one command and returns its exit status."""
    try:
        _dispatch(*global_flags.split_trust(list(arguments)))
        sys.stdout.flush()
    except UserError as error:
        return _refuse(error)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 128 + stopped.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python's last flush fails too.
        return 1
    except OSError as error:  # Such as output to a full disk, or a path that cannot be looked into.
        if is_users_fault(error):
            raise
        return _refuse(error)
    return 0


def _dispatch(arguments: list[str], trust_code: bool) -> None:
    if arguments in ([], ["--help"], ["-h"]):
        verbs = "\n".join(f"  {verb:<10} {purpose}" for verb, purpose in VERBS.items())
        print(f"usage: {program()} --config=CONFIG[:SIZE] [--workdir=DIR] [--config.KEY=VALUE ...]")
        print(f"       {program()} VERB [--help] ...\n\n{verbs}\n\n{global_flags.HELP}")
        return
    verb = "train" if arguments[0].startswith("-") else arguments.pop(0)
    if verb not in VERBS:
        raise UserError(f"there is no verb {verb!r}; {suggest(verb, VERBS)}")
    module = importlib.import_module(f"mlm.cli.{verb}")
    parser = Parser(prog=f"{program()} {verb}", description=VERBS[verb], allow_abbrev=False)
    module.add_arguments(parser)
    parsed = parser.parse(arguments)
    sweep_cache()
    if verb not in _WITHOUT_STEPS:
        process.keep_freed_memory()
        process.cache_compilations()
    with trusting(*[parsed.config] if "config" in parsed else [], any_code=trust_code):
        module.run(parsed)


def program() -> str:
    """How the user started us, for commands that we suggest."""
    return f"python {sys.argv[0]}" if sys.argv[0].endswith("main.py") else "mlm"
