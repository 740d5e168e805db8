"""Measuring how much of a text repeats earlier text, in bounded memory."""

from collections.abc import Iterable, Mapping

import numpy as np
import xxhash


class RepeatMeter:
    """Finds the share of bytes that lie in a line seen before.

    It estimates the length of the *distinct* lines, by priority sampling (Duffield, Lund and Thorup 2007)
    with a line's hash as its random draw. So the answer does not hang on whether a very frequent line was
    sampled. It is exact up to `capacity` distinct lines, then within about `capacity ** -0.5`.

    >>> meter = RepeatMeter()
    >>> meter.add(["same\\nonce", "same\\nsame"])
    >>> meter.share()
    0.5
    """

    def __init__(self, capacity: int = 1 << 17) -> None:
        self._capacity = capacity
        self._bytes = 0
        # The sample is every distinct line whose rank, its hash over its length, is under the threshold.
        self._threshold = np.inf
        self._ranks, self._lengths = [np.empty(0)], [np.empty(0, np.int64)]
        self._unmerged = 0

    def add(self, texts: Iterable[str]) -> None:
        """Takes in more text."""
        lines = list(filter(None, map(bytes.strip, b"\n".join(map(str.encode, texts)).split(b"\n"))))
        lengths = np.fromiter(map(len, lines), np.int64, len(lines))
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64, len(lines))
        ranks = hashes / 2.0**64 / lengths
        sampled = ranks < self._threshold
        self._bytes += int(lengths.sum())
        self._ranks.append(ranks[sampled])
        self._lengths.append(lengths[sampled])
        self._unmerged += 1 + int(sampled.sum())
        if self._unmerged > self._capacity // 4:
            self._merge()

    def share(self) -> float:
        """The share of the bytes so far that are repeats."""
        self._merge()
        distinct = np.maximum(self._lengths[0], 1 / self._threshold).sum()
        return max(0.0, 1 - float(distinct) / self._bytes) if self._bytes else 0.0

    def state(self) -> dict[str, np.ndarray]:
        """All that `restore` needs to make another meter go on as this one would."""
        self._merge()
        totals = {"bytes": np.array(self._bytes), "threshold": np.array(self._threshold)}
        return {"ranks": self._ranks[0], "lengths": self._lengths[0], **totals}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Goes on from another meter's `state`."""
        self._ranks, self._lengths = [state["ranks"]], [state["lengths"]]
        self._bytes, self._threshold = int(state["bytes"]), float(state["threshold"])

    def _merge(self) -> None:
        ranks, first = np.unique(np.concatenate(self._ranks), return_index=True)
        if len(ranks) > self._capacity:
            self._threshold = ranks[self._capacity]
        self._ranks = [ranks[: self._capacity]]
        self._lengths = [np.concatenate(self._lengths)[first[: self._capacity]]]
        self._unmerged = 0
