"""Tells memory that keeps growing from memory that settles, and finds its holder by comparing censuses."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from .._data.records import MOST_GRAPH_NODES, UNKNOWN_HOLDER, Census, Holder, Leak

# The gauges of memory, each with the least growth for a step that is looked into. The heap shows growth that the
# process's size hides while free memory is reused, and the process has what does not come from malloc.
DEVICE, HEAP, PROCESS = "device", "heap", "process"
_LEAST_GROWTH = {DEVICE: 2**11, HEAP: 2**12, PROCESS: 2**16}
_LEAST_IN_TENSORS, _LEAST_ELSEWHERE = 2**11, 2**17
_STEADY = 0.7  # Growth that falls below this share of what it was is settling.
_NODE_BYTES = 4000  # The most that one node of a graph takes on the host.
_READINGS_BETWEEN_CENSUSES = 8


class _Look(NamedTuple):
    step: int
    level: int
    census: Census


class LeakWatch:
    """Judges readings of memory that come at even intervals. It knows nothing of torch.

    When a gauge has risen for nine readings, to a level that it never had, three censuses are taken. What grew from
    each to the next is the leak, for as long as the gauge keeps rising.

    Args:
        every: The steps between two readings.
        take_census: Gets the gauge and the step. It returns None if no census can be afforded now.
    """

    def __init__(self, every: int, take_census: Callable[[str, int], Census | None]) -> None:
        self.every = every
        self.leak: Leak | None = None
        self.gauge: str | None = None  # The one that is being followed.
        self._take_census = take_census
        self._readings: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=9))
        self._highest_earlier: dict[str, int] = defaultdict(int)
        self._looks: list[_Look] = []
        self._top = self._pause = self._paused_until = 0

    def record(self, step: int, levels: Mapping[str, int], may_begin: bool = True) -> None:
        """Takes in the bytes of each gauge after a step. Without `may_begin`, no new suspicion is followed."""
        for gauge, level in levels.items():
            if len(readings := self._readings[gauge]) == readings.maxlen:
                self._highest_earlier[gauge] = max(self._highest_earlier[gauge], readings[0])
            readings.append(level)
        if self.gauge is None:
            if may_begin and step >= self._paused_until:
                self.gauge, self._top = next(filter(self._is_rising, levels), None), 0
        elif not self._goes_on(self.gauge):
            self._give_up(step)
        if self.gauge is None:
            return
        if self.leak is not None:
            self.leak = replace(self.leak, last_step=step)
        elif not self._looks or step >= self._looks[-1].step + _READINGS_BETWEEN_CENSUSES * self.every:
            self._look(self.gauge, step)

    def _floors(self, gauge: str) -> list[int]:
        """Returns the lowest reading of each third. What comes and goes within a few steps leaves those alone."""
        readings = list(self._readings[gauge])
        return [min(readings[start : start + 3]) for start in range(0, len(readings) - 2, 3)]

    def _is_rising(self, gauge: str) -> bool:
        floors, least = self._floors(gauge), 3 * self.every * _LEAST_GROWTH[gauge]
        is_steady = len(floors) == 3 and all(later - earlier >= least for earlier, later in pairwise(floors))
        return is_steady and floors[-1] > self._highest_earlier[gauge]

    def _goes_on(self, gauge: str) -> bool:
        first, _, last = self._floors(gauge)
        start = self._looks[0].level if self._looks else first
        self._top = max(self._top, last)
        rate = max(_LEAST_GROWTH[gauge], self.leak.bytes_per_step if self.leak else 0)
        return last >= (start + self._top) / 2 and last - first >= 6 * self.every * rate / 4

    def _give_up(self, step: int) -> None:
        self._pause = 2 * self._pause or 9 * self.every
        self.gauge, self.leak, self._looks, self._paused_until = None, None, [], step + self._pause

    def _look(self, gauge: str, step: int) -> None:
        if (census := self._take_census(gauge, step)) is not None:
            self._looks.append(_Look(step, self._floors(gauge)[-1], census))
        if len(self._looks) == 3:
            self.leak = _leak_in(self._looks)
            if self.leak is None:
                self._give_up(step)


def _leak_in(looks: list[_Look]) -> Leak | None:
    """Returns what grew most, and steadily, over three censuses."""

    def steady_rate(values: list[int]) -> float:
        early, late = ((values[at + 1] - values[at]) / (looks[at + 1].step - looks[at].step) for at in (0, 1))
        return (early + late) / 2 if late >= _STEADY * early and early >= late / 4 else 0

    by_key = [{holder.key: holder for holder in look.census.holders} for look in looks]

    def rate_of(holder: Holder, measure: str) -> float:
        return steady_rate([getattr(each.get(holder.key), measure, 0) for each in by_key])

    census = looks[-1].census
    holders = [holder for holder in census.holders if holder.kind != UNKNOWN_HOLDER or holder.tensors]
    found: list[tuple[float, Holder | None]] = [
        (rate, holder) for holder in holders if (rate := rate_of(holder, "nbytes")) >= _LEAST_IN_TENSORS
    ]
    in_tensors = [sum(holder.nbytes for holder in look.census.holders if holder.tensors) for look in looks]
    rest = steady_rate([look.level - nbytes for look, nbytes in zip(looks, in_tensors, strict=True)])
    if census.device == "cpu" and rest >= _LEAST_IN_TENSORS:
        # A backward pass frees what its graph has saved, but the nodes stay for as long as the loss does.
        graphs = max(holders, key=lambda holder: holder.graph_nodes, default=None)
        if graphs and (graphs.graph_nodes >= MOST_GRAPH_NODES or rate_of(graphs, "graph_nodes") * _NODE_BYTES >= rest):
            found.append((rest + rate_of(graphs, "nbytes"), graphs))
        elif rest >= _LEAST_ELSEWHERE:
            found.append((rest, None))
    rate, holder = max(found, key=lambda each: each[0], default=(0, None))
    return Leak(holder, census.device, looks[0].step, looks[-1].step, rate) if rate else None


def with_growth(census: Census, earlier: Census | None) -> Census:
    """Returns the census with each holder's growth for a step, if `earlier` is comparable with it."""
    if earlier is None or earlier.device != census.device or not (earlier.step or 0) < (census.step or 0):
        return census
    steps, before = (census.step or 0) - (earlier.step or 0), {each.key: each.nbytes for each in earlier.holders}
    holders = (replace(each, growth=(each.nbytes - before.get(each.key, 0)) / steps) for each in census.holders)
    return replace(census, holders=tuple(holders))
