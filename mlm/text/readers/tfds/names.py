"""How a data set is named: `tfds:NAME[/CONFIG][:VERSION][@SPLIT]`, or `tfds:DIRECTORY[@SPLIT]`."""

import re
from typing import NamedTuple, Self

from mlm.errors import UserError

_PREFIX = "tfds:"
# Stricter than TFDS, where `namespace:name` fetches code from the network and runs it.
_CATALOG_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:(\d+|\*)(\.(\d+|\*)){2})?", re.ASCII)
_DIRECTORY = re.compile(r"[/.~]|\w+://")


def is_tfds(source: str) -> bool:
    """Whether a source names a TFDS data set."""
    return source.startswith(_PREFIX)


class Name(NamedTuple):
    data_set: str
    """A name in TFDS's catalog, or the directory of a prepared version."""
    split: str

    @classmethod
    def parse(cls, source: str) -> Self:
        """Splits a source into its data set and split.

        >>> Name.parse("tfds:c4/en:3.1.0@validation[:1%]")
        Name(data_set='c4/en:3.1.0', split='validation[:1%]')
        >>> Name.parse("tfds:/home/me@work/squad/v1.1/3.0.0")
        Name(data_set='/home/me@work/squad/v1.1/3.0.0', split='train')
        """
        data_set, _, split = (whole := source.removeprefix(_PREFIX)).rpartition("@")
        name = cls(data_set, split) if data_set and "/" not in split else cls(whole, "train")
        if not name.split or not (name.is_directory or _CATALOG_NAME.fullmatch(name.data_set)):
            raise UserError(
                f"{source} does not name a data set. Write tfds:NAME[/CONFIG][:VERSION][@SPLIT], as in "
                "tfds:glue/sst2@validation, or tfds:DIRECTORY[@SPLIT] with a path that starts with / or ./."
            )
        return name

    @property
    def is_directory(self) -> bool:
        """Whether the data set is named by its path."""
        return bool(_DIRECTORY.match(self.data_set))
