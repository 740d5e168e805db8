"""Picking the English prose out of documentation written in reStructuredText or Markdown."""

import re
from collections.abc import Iterator

MIN_WORDS = 5

_CODE = re.compile(r"```.*?```|>>>.*?(?=\n *\n|\Z)", re.DOTALL)
_OPENS_CODE = re.compile(r"\.\. (?:code|code-block|math|plot|testcode|autosummary)::|(?!\.\.).*::$")
_STRUCTURE = re.compile(
    r"""
      [-=~^*+|#\s]{3,}$                      # a rule, or a table's border
    | [|#]                                   # a table's row, or a heading
    | \.\.\ (?!\w+::\ \w+\ \w+)              # a directive or a reference
    | [*\w]+(?:,\ [*\w]+)*\ :(?:\ |$)        # a parameter and its type
    | [A-Z]\w*(?:\ \w+)?:$                   # a section's title
    """,
    re.VERBOSE,
)
_LABEL = re.compile(r"(?:[-*+]|\d+[.)]|\.\. \w+::|:[\w ]+:|[*a-z_][*\w]*(?: \(.*?\))?(?::| --| -))\s+")
_MARKUP = [
    (re.compile(r" \[\w+\]_"), ""),  # A citation.
    (re.compile(r" <[^<>\s]+>(?=`)"), ""),  # A link's target.
    (re.compile(r"\[([^\[\]]+)\]\([^()\s]+\)"), r"\1"),
    (re.compile(r":[\w:]+:(?=`)"), ""),  # A role.
    (re.compile(r"`(?:_+\b|~)?"), ""),
    (re.compile(r"\*\*?(\w[^*]*)\*\*?"), r"\1"),
    (re.compile(r"::$"), ":"),
]
_NOT_PROSE = re.compile(r"\\|://|>>>|::|[{}|`]")
_WORD = re.compile(r"(?<!\S)[(\"'\u201c]?[A-Za-z][a-z'\u2019-]*[)\"'\u201d.,;:?!]*(?!\S)")


def paragraphs(documentation: str) -> Iterator[str]:
    """Yields each paragraph of prose as one line, without code, tables, headings or markup.

    >>> list(paragraphs("Returns the *first* of\\nthe ``items``.\\n\\n>>> first([1])\\n1"))
    ['Returns the first of the items.']
    """
    for lines in _blocks(_CODE.sub("", documentation)):
        text = " ".join(" ".join(lines).split())
        if text.count(" ") + 1 < MIN_WORDS:
            continue
        for markup, replacement in _MARKUP:
            text = markup.sub(replacement, text)
        words = len(_WORD.findall(text))
        if words >= max(MIN_WORDS, 0.7 * (text.count(" ") + 1)) and not _NOT_PROSE.search(text):
            yield text


def _blocks(text: str) -> Iterator[list[str]]:
    block: list[str] = []
    code_below = None  # Lines indented by more than this are code.
    for raw in text.splitlines():
        line = raw.strip()
        indent = len(raw) - len(raw.lstrip())
        if code_below is not None and (not line or indent > code_below):
            continue
        code_below = indent if "::" in line and _OPENS_CODE.match(line) else None
        is_prose = line and "    " not in line and not _STRUCTURE.match(line)
        label = _LABEL.match(line)
        if block and (label or not is_prose):
            yield block
            block = []
        if is_prose:
            block.append(line[label.end() :] if label else line)
        if block and code_below is not None:
            yield block
            block = []
    if block:
        yield block
