"""The flags that any verb takes, among them Abseil's and JAX's own, anywhere before a `--`."""

import logging
from typing import Any, NoReturn

from absl import app, flags
from absl import logging as absl_logging
from absl.flags import argparse_flags
from absl.logging import converter

from mlm.console import log
from mlm.errors import UserError

HELP = """Any verb also takes:
  --trust-code       lets a stored model import the block or task that it names
  --flagfile=FILE    flags from a file, one on each line
  --verbosity=LEVEL  -1 hides progress, 0 adds the libraries' logs, 1 their debugging
  --jax_*            JAX's own, such as --jax_platforms=cpu; --helpfull lists them"""

_BYTE_ORDER_MARK = "\ufeff"


class _Parser(argparse_flags.ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> Any:
        # With Abseil's -v, a text such as "-very good" would be taken for that flag.
        return super().add_argument(*(name for name in names if name.startswith("--")), **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def parse(argv: list[str]) -> list[str]:
    """For `app.run`: sets these flags, and returns the arguments that are left for the verb."""
    arguments = _with_flag_files(argv[1:])
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own, texts = arguments[:end], arguments[end:]
    if any(each.startswith(("--jax_", "--nojax_", "--helpfull")) for each in own):
        import jax  # It takes a second, which some verbs need not pay.

        jax.config.config_with_absl()
    try:
        _, others = _Parser(add_help="--helpfull" in own, allow_abbrev=False).parse_known_args(
            [each for each in own if not _sets_switch(each)]
        )
    except (flags.Error, ValueError) as error:
        raise UserError(f"{error}.") from error
    # `app.run` sets a verbosity of its own in between, so it is asked now whether the user did.
    verbosity = None if flags.FLAGS["verbosity"].using_default_value else flags.FLAGS.verbosity
    app.call_after_init(lambda: _set_up_logging(verbosity))
    return others + texts


def split_trust(arguments: list[str]) -> tuple[list[str], bool]:
    """The arguments without `--trust-code`, and whether it was among them."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    others = [each for each in arguments[:end] if each not in ("--trust-code", "--trust_code")]
    return others + arguments[end:], len(others) < end


def _with_flag_files(arguments: list[str]) -> list[str]:
    try:
        read = flags.FLAGS.read_flags_from_files(arguments, force_gnu=True)
    except (flags.Error, UnicodeError) as error:
        raise UserError(f"cannot read --flagfile: {str(error).removeprefix('ERROR:: ')}.") from error
    # Abseil leaves a byte-order mark on the first line, which then passes for neither comment nor flag.
    lines = ((line, line.removeprefix(_BYTE_ORDER_MARK)) for line in read)
    return [bare for line, bare in lines if bare == line or (bare and not bare.startswith(("#", "//")))]


def _sets_switch(argument: str) -> bool:
    """Takes Abseil's `--switch=false`, which its bridge to argparse refuses."""
    name, valued, value = argument.partition("=")
    if valued and name[:2] == "--" and name[2:] in flags.FLAGS and flags.FLAGS[name[2:]].boolean:
        flags.FLAGS[name[2:]].parse(value)
        return True
    return False


def _set_up_logging(verbosity: int | None) -> None:
    if verbosity is not None:
        log.setLevel(converter.absl_to_standard(verbosity))
    if verbosity is None or verbosity < absl_logging.INFO:
        absl_logging.set_verbosity(absl_logging.WARNING if verbosity is None else verbosity)
        # Or libraries that have a handler of their own would say everything twice.
        logging.root.removeHandler(absl_logging.get_absl_handler())
        # Orbax logs tracebacks for faults that we report in a line.
        absl_logging.get_absl_logger().setLevel(logging.CRITICAL)
