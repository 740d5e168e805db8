"""The schemes that mark entities with tags, and how each is brought to IOB2.

IOB2 opens every entity with B-. IOB1 does so only to part it from one of the same type just before. BIOES
also closes one with E-, and gives S- to one of a single word; BILOU and BMES spell the same with L, U and M.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Sequence

from mlm.errors import UserError

PLAIN = "plain"

_TAG = re.compile(r"([BIESLUM])(?:-(.+))?", re.IGNORECASE)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}
_UNTYPED = "ENTITY"


def find_scheme(sentences: Iterable[Sequence[str]]) -> str:
    """The scheme that most of the tags follow, so that a few faults are found and not taken for the rule.

    >>> find_scheme([["I-PER", "I-PER", "O"], ["I-LOC", "B-LOC"]]), find_scheme([["NOUN", "VERB"]])
    ('IOB1', 'plain')
    """
    counts: collections.Counter[str] = collections.Counter()
    for tags in sentences:
        before = ""
        for prefix, name in map(_parse, tags):
            counts[prefix] += 1
            if name and name != before:
                counts[f"opening {prefix}"] += 1
            before = name
    if counts["?"] >= sum(counts[prefix] for prefix in "BIES") and (counts["?"] or not counts["O"]):
        return PLAIN
    if 2 * (counts["E"] + counts["S"]) > counts["B"] + counts["S"] + counts["opening I"]:
        return "BIOES"
    # A needless B- does no harm in IOB1, but more than a few make it IOB2 with faults.
    return "IOB1" if counts["opening I"] > 4 * counts["opening B"] else "IOB2"


def to_iob2(tags: Sequence[str], scheme: str, place_of: Callable[[int], str]) -> list[str]:
    """Checks a sentence's tags against the scheme and converts them. `place_of` locates a word.

    >>> to_iob2(["S-PER", "O", "B-LOC", "E-LOC"], "BIOES", str)
    ['B-PER', 'O', 'B-LOC', 'I-LOC']
    """
    if scheme == PLAIN:
        return list(tags)

    def broken(index: int, problem: str) -> UserError:
        return UserError(
            f"{place_of(index)}: {tags[index][:40]!r} {problem} in {scheme}, which the file uses; mend it."
        )

    converted, open_name = [], ""
    for index, (prefix, name) in enumerate(map(_parse, tags)):
        if prefix not in ("OBIES" if scheme == "BIOES" else "OBI"):
            raise broken(index, "is not a tag")
        continues = prefix in "IE" and name == open_name
        stray = prefix in "IE" and not continues and scheme != "IOB1"
        if stray or (scheme == "BIOES" and open_name and not continues):
            raise broken(
                index, f"cannot follow {tags[index - 1][:40]!r}" if index else "cannot start a sentence"
            )
        converted.append("O" if prefix == "O" else f"{'I' if continues else 'B'}-{name}")
        open_name = name if prefix in "BI" else ""
    if scheme == "BIOES" and open_name:
        raise broken(len(tags) - 1, "cannot end a sentence")
    return converted


def entity_types(tags: Iterable[str]) -> list[str]:
    """The types that the tags mark, sorted; none if any tag is a plain one."""
    parsed = [_parse(tag) for tag in tags]
    return [] if any(prefix == "?" for prefix, _ in parsed) else sorted({name for _, name in parsed if name})


@functools.lru_cache(maxsize=4096)
def _parse(tag: str) -> tuple[str, str]:
    """The prefix, out of OBIES or ? for a plain tag, and the entity's type."""
    if match := _TAG.fullmatch(tag):
        prefix = match[1].upper()
        if match[2] or prefix in "BIES":
            return _SYNONYMS.get(prefix, prefix), match[2] or _UNTYPED
    return "O" if tag in ("O", "o") else "?", ""
