"""Columns for a terminal."""

from collections.abc import Sequence

from rich.cells import cell_len

from mlm.cli.terminal import printable


def aligned(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """Lays out a plain table, whose first columns hold `names` and are set to the left.

    >>> print(aligned([["task", "mean"], ["rte", "5.0"]]))
    task  mean
    rte    5.0
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))  # A Chinese character takes two columns.
        return cell + gap if at < names else gap + cell

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows)
