"""Orders recipes by a figure, and says which of them the seeds cannot tell apart."""

import dataclasses
from collections.abc import Mapping, Sequence

import scipy.stats

from mlm.analysis.suite import Spread

SIGNIFICANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Standing(Spread):
    name: str
    within_spread_of: list[str]


def ranked(values: Mapping[str, Sequence[float]], *, lowest_first: bool) -> list[Standing]:
    """
    >>> losses = {"a": [5.0, 5.1, 5.2], "b": [4.0, 4.1, 4.2], "c": [4.0, 4.2, 4.4]}
    >>> [(each.name, each.within_spread_of) for each in ranked(losses, lowest_first=True)]
    [('b', ['c']), ('c', ['b']), ('a', [])]
    """
    spreads = {name: Spread.of(each) for name, each in values.items()}
    order = sorted(spreads, key=lambda name: spreads[name].mean, reverse=not lowest_first)
    return [
        Standing(
            **vars(spreads[name]),
            name=name,
            within_spread_of=[n for n in order if n != name and not differ(spreads[name], spreads[n])],
        )
        for name in order
    ]


def differ(one: Spread, other: Spread) -> bool:
    """By Welch's two-sided t-test. A single seed shows no difference at all."""
    if one.deviation is None or other.deviation is None:
        return False
    if not (one.deviation or other.deviation):
        return one.mean != other.mean
    sides = (x for side in (one, other) for x in (side.mean, side.deviation, len(side.values)))
    return bool(scipy.stats.ttest_ind_from_stats(*sides, equal_var=False).pvalue < SIGNIFICANCE)
