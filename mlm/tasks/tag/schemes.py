"""The schemes that mark entities with tags, and how each is brought to IOB2.

IOB2 opens every entity with B-. IOB1 does so only to part it from one of the same type just before. BIOES
also closes one with E-, and gives S- to one of a single word; BILOU and BMES spell the same with L, U and M.
The letter may come before or after the type, or stand alone. In IO, a tag is the type itself, or O.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Sequence

from mlm.errors import UserError
from mlm.tasks.label_matching import key_of

PLAIN = "plain"

_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?|(.+)[-_]([BIESLUM])", re.IGNORECASE)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}
_STAND_INS = {"S": "SBI", "B": "BI", "E": "EI", "I": "I"}  # For a model whose scheme lacks a prefix.
_UNTYPED = "ENTITY"


def find_scheme(sentences: Iterable[Sequence[str]]) -> str:
    """The scheme that most of the tags follow, so that a few faults are found and not taken for the rule.

    >>> find_scheme([["I-PER", "I-PER", "O"], ["I-LOC", "B-LOC"]]), find_scheme([["NOUN", "VERB"]])
    ('IOB1', 'plain')
    """
    counts: collections.Counter[str] = collections.Counter()
    seen = set[str]()
    for tags in sentences:
        before = ""
        seen.update(tags)
        for prefix, name in map(_parse, tags):
            counts[prefix] += 1
            if prefix in "BI" and name != before:
                counts[f"opening {prefix}"] += 1
            before = name
    are_bare = counts["?"] >= sum(counts[prefix] for prefix in "BIES") and (counts["?"] or not counts["O"])
    if are_bare or _are_letters(seen):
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
    """The types that a set of tags marks, sorted; none if they are plain ones, such as parts of speech.

    >>> entity_types(["O", "PER-B", "LOC-I"]), entity_types(["O", "PER"]), entity_types(["O", "N", "V"])
    (['LOC', 'PER'], ['PER'], [])
    """
    bare, marked = set[str](), list[str]()
    for tag in (tags := set(tags)) - {"O", "o"}:
        bare.add(tag) if is_bare(tag) else marked.append(_parse(tag)[1])
    if _are_letters(tags):
        return []
    if len(marked) > len(bare):
        return sorted(set(marked))
    return sorted({*bare, *marked}) if "O" in tags and min(map(len, bare), default=0) > 1 else []


def is_bare(tag: str) -> bool:
    """Whether a tag is neither O nor marked with a scheme's letter."""
    return _parse(tag)[0] == "?"


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and end of each entity, in any scheme. As in conlleval, a stray `I-` opens one.

    >>> entities(["B-PER", "L-PER", "O", "I-LOC", "B-LOC"])
    [('PER', 0, 2), ('LOC', 3, 4), ('LOC', 4, 5)]
    """
    found, open_name = list[tuple[str, int, int]](), ""
    for index, (prefix, name) in enumerate(map(_parse, tags)):
        if prefix in "IE?" and name == open_name:
            found[-1] = (name, found[-1][1], index + 1)
        elif prefix != "O":
            found.append((name, index, index + 1))
        open_name = name if prefix in "BI?" else ""
    return found


def roles_of(tags: Sequence[str]) -> list[tuple[str, str]]:
    """Each tag's letter and type as `entities` reads them; all are O if they mark no entities."""
    return list(map(_parse, tags if entity_types(tags) else "O" * len(tags)))


def respeller(names: Sequence[str]) -> Callable[[Sequence[str]], list[str]]:
    """What spells a sentence's entities with a model's `names`. A tag that it has none for stays.

    >>> respeller(["O", "U_per", "B_per", "L_per"])(["B-PER", "B-PER", "I-PER"])
    ['U_per', 'B_per', 'L_per']
    """
    roles = [(prefix.replace("?", "I"), name, tag) for tag in names for prefix, name in [_parse(tag)]]
    known = {(prefix, spelled): tag for prefix, name, tag in roles for spelled in (key_of(name), name)}

    def respell(tags: Sequence[str]) -> list[str]:
        spelled = list(tags)
        for name, first, after in entities(tags):
            for at, role in enumerate("S" if after == first + 1 else f"B{'I' * (after - first - 2)}E", first):
                keys = ((prefix, each) for each in (name, key_of(name)) for prefix in _STAND_INS[role])
                spelled[at] = next((known[key] for key in keys if key in known), tags[at])
        return spelled

    return respell if entity_types(names) else list


def _are_letters(tags: set[str]) -> bool:
    """Whether they are single letters that no scheme would use without a B, as U and L for letter case."""
    letters = set(map(str.upper, tags))
    return all(len(tag) == 1 for tag in letters) and "B" not in letters and not letters <= {"I", "O"}


@functools.lru_cache(maxsize=4096)
def _parse(tag: str) -> tuple[str, str]:
    """The prefix, out of OBIES or ? for a bare tag, and the entity's type."""
    if match := _TAG.fullmatch(tag):
        prefix = (match[1] or match[4]).upper()
        return _SYNONYMS.get(prefix, prefix), match[2] or match[3] or _UNTYPED
    return ("O", "") if tag in ("O", "o") else ("?", tag)
