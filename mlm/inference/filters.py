"""Which documents of an index have the values that a search asks for."""

import json
from typing import Any

import numpy as np

from mlm.errors import UserError, listed
from mlm.inference.index_file import IndexFile
from mlm.text.readers.cells import as_list, as_whole


def matching(index: IndexFile, where: str) -> np.ndarray:
    """A flag for each document: whether every column of the JSON object `where` has one of its values."""
    wanted = {name.strip().casefold(): _spellings(values) for name, values in json.loads(where).items()}
    flags, names = np.zeros(len(index), bool), {"id": "id"}
    for row, (own_id, fields) in enumerate(zip(index.column("id"), index.column("fields"), strict=True)):
        record = {"id": own_id} | json.loads(fields)
        cells = {name.strip().casefold(): value for name, value in record.items()}
        names |= {name.strip().casefold(): name for name in record}
        flags[row] = all(values & _spellings(cells.get(name)) for name, values in wanted.items())
    if unknown := wanted.keys() - names.keys():
        known = listed(names.values(), 30)
        raise UserError(f"--where names the column {min(unknown)!r}, and {index.path} has only {known}.")
    return flags


def _spellings(cell: Any) -> set[str]:
    """A cell's value, or each in its list, so that letter case and 7 or 7.0 make no difference."""
    values = as_list(cell)
    texts = (
        "" if each is None else str(each).strip().casefold()
        for each in ([cell] if values is None else values)
    )
    texts = (text.removesuffix(" 00:00:00") for text in texts)  # A workbook's dates have a time.
    return {text if (whole := as_whole(text)) is None else str(whole) for text in texts}
