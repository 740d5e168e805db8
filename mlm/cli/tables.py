"""Columns for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """The first columns hold `names` and are set to the left; the others, to the right.

    >>> print(aligned([["task", "mean"], ["rte", "5.0"]]))
    task  mean
    rte    5.0
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        return cell.ljust(widths[at]) if at < names else cell.rjust(widths[at])

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows)
