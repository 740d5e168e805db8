"""Zero-shot classes, known to a model only by prompts that name them (Radford et al. 2021)."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Self

from mlm.errors import UserError, listed
from mlm.tasks.label_matching import key_of, match_labels
from mlm.text.readers.cells import as_whole
from mlm.text.readers.examples import Captioned, Reading
from mlm.text.readers.inputs import find_inputs

BLANK = "{}"
USUAL_TEMPLATE = "a photo of a {}."
MAX_PROMPTS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Classes:
    names: list[str]
    templates: list[str]
    index: dict[str, int]  # Of the name for each label in the file.

    @classmethod
    def of(cls, examples: Sequence[Captioned], reading: Reading, templates: str) -> Self | None:
        """Those that `reading.labels` names, or else the examples' own labels.

        None if there is nothing to prompt with, and neither the settings nor the examples call for it.
        """
        places = {each.label: each.place for each in reversed(examples) if each.label}
        given = _entries("data.labels", reading.labels, ",", reading.encoding)
        names = given or list({key_of(label): label for label in sorted(places)}.values())
        if problem := _problem(examples, names, named=bool(given)):
            if given or templates or reading.label_column or not any(each.caption for each in examples):
                raise UserError(problem)
            return None
        wordings = _entries("task.templates", templates, "|", reading.encoding) or [USUAL_TEMPLATE]
        if lacking := [wording for wording in wordings if BLANK not in wording]:
            raise UserError(
                f"task.templates has {listed(lacking[:1])}, which is no file and has no {BLANK} for the "
                f"class's name; write it as in {USUAL_TEMPLATE!r}, with | between several."
            )
        if len(names) * len(wordings) > MAX_PROMPTS:
            raise UserError(
                f"{len(names):,} classes and {len(wordings):,} templates make over {MAX_PROMPTS:,} prompts; "
                "use fewer."
            )
        numbers = {key_of(name): number for number, name in enumerate(names)}
        if twice := [name for number, name in enumerate(names) if numbers[key_of(name)] != number]:
            raise UserError(f"data.labels has {listed(twice, 4)} twice; give each class a name of its own.")
        if given:
            return cls(names, wordings, match_labels(places, names, given))
        return cls(names, wordings, {label: numbers[key_of(label)] for label in places})

    def prompts(self, template: str) -> list[str]:
        """
        >>> Classes(["cat", "dog"], [], {}).prompts("a {}, {sic}")
        ['a cat, {sic}', 'a dog, {sic}']
        """
        return [template.replace(BLANK, name) for name in self.names]


def _problem(examples: Sequence[Captioned], names: Sequence[str], *, named: bool) -> str:
    place = examples[0].place
    if not any(each.label for each in examples):
        return f"{place}: zero-shot accuracy needs each image's class; name the column as data.label_column."
    if len(names) < 2 or not (named or any(as_whole(name) is None for name in names)):
        return (
            f"{place}: zero-shot accuracy needs the names of two or more classes, not {listed(names, 4)}; "
            "list them in the order in which they are numbered: --config.data.labels=A,B,C."
        )
    return ""


def _entries(setting: str, typed: str, separator: str, encoding: str) -> list[str]:
    """The lines of the file that a setting names, or else its own parts."""
    parts = typed.split(separator)
    if typed and os.path.isfile(os.path.expanduser(typed)):  # noqa: PTH111, PTH113 (Path's raise on long text)
        (file,) = find_inputs(typed, Reading(encoding=encoding))
        parts = [line for _, line in file.whole_lines()]
    entries = [part.strip() for part in parts if part.strip()]
    if typed and not entries:
        raise UserError(f"{setting}={typed} lists nothing; fill it, or leave it out.")
    return entries
