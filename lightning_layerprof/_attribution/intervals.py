"""Arithmetic on stretches of time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from .._events import Interval


class Timeline:
    """Holds the union of some intervals of time."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._before = [0, *accumulate(end - start for start, end in zip(self._starts, self._ends, strict=True))]

    @property
    def length(self) -> int:
        """Returns the total time that the intervals cover."""
        return self._before[-1]

    def gaps_in(self, windows: Iterable[Interval]) -> Timeline:
        """Returns the parts of the windows that this timeline does not cover."""
        gaps: list[Interval] = []
        for start, end in windows:
            first, last = bisect_right(self._ends, start), bisect_right(self._starts, end)
            gaps += zip([start, *self._ends[first:last]], [*self._starts[first:last], end], strict=True)
        return Timeline(gap for gap in gaps if gap[1] > gap[0])

    def covered(self, start: int, end: int) -> int:
        """Returns how much of the time from `start` to `end` this timeline covers."""
        return self._up_to(end) - self._up_to(start) if end > start else 0

    def _up_to(self, time: int) -> int:
        count = bisect_right(self._starts, time)
        return self._before[count] - max(0, self._ends[count - 1] - time) if count else 0
