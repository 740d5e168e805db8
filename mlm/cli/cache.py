"""Lists what the cache holds, or removes what has not been used for a while."""

import argparse
import datetime
import time
from collections.abc import Sequence

from mlm.cli.arguments import Parser
from mlm.cli.terminal import aligned, as_json
from mlm.console import log
from mlm.errors import UserError
from mlm.files import cache_root
from mlm.text.cache import KINDS, Entry, list_entries, remove_entry

USUAL_DAYS = 30

_MANY_AND_SMALL = ("digests", "compiled")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--prune", action="store_true", help="remove the entries that --days and --kind pick")
    parser.add_argument(
        "--days", type=float, help=f"only those unused for so long; with --prune, by default {USUAL_DAYS}"
    )
    parser.add_argument("--kind", choices=KINDS, help="only those of this kind")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    days = USUAL_DAYS * arguments.prune if arguments.days is None else arguments.days
    if not days >= 0:
        raise UserError(f"--days={days:g} must be 0 or more.")
    chosen = [
        entry
        for entry in list_entries()
        if arguments.kind in (None, entry.kind) and max(time.time() - entry.used, 0) >= days * 86_400
    ]
    if arguments.prune:
        picked, chosen = len(chosen), [entry for entry in chosen if remove_entry(entry)]
        if in_use := picked - len(chosen):
            log.info(f"Kept {in_use:,} that another process is using.")
    size = sum(entry.bytes for entry in chosen)
    if arguments.json:
        listed = [vars(entry) | {"path": str(entry.path), "used": _date(entry.used)} for entry in chosen]
        facts = {"cache": str(cache_root()), "pruned": arguments.prune, "bytes": size, "entries": listed}
        print(as_json(facts))
        return
    if chosen:
        print(_table(chosen))
    count = f"{len(chosen):,} {'entry' if len(chosen) == 1 else 'entries'}"
    unused = f" unused for {days:g} days" if days else ""
    print(f"{'Removed ' * arguments.prune}{count}{unused}, {size / 1e6:,.1f} MB, in {cache_root()}.")


def _table(entries: Sequence[Entry]) -> str:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        name = "*" if entry.kind in _MANY_AND_SMALL else entry.path.name
        groups.setdefault(f"{entry.kind}/{name}", []).append(entry)
    rows = [["entry", "last used", "MB"]]
    for name, group in groups.items():
        used, size = max(each.used for each in group), sum(each.bytes for each in group)
        rows.append([name, _date(used)[:10], f"{size / 1e6:,.1f}"])
    return aligned(rows, names=2)


def _date(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
