"""Takes the profiler's own time out of the host's."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter

from .sites import Site
from .walk import Walk

_MOST_REMOVED = 0.8  # The cost of an event is an estimate, and must not make real work vanish.
_SHORT_NS = 10**6  # An operator that is longer most likely went on working while we looked at the step's line.


def remove_overhead(walk: Walk) -> None:
    """Subtracts the profiler's time from each cell's `host_ns`, and leaves the amount in its `own_ns`."""
    for tick in walk.recording.ticks:
        for start, end, cell in walk.moves[(at := bisect_left(walk.moves, tick.time, key=itemgetter(1))) : at + 1]:
            cell.own_ns += min(tick.held_ns, end - tick.time) * (start <= tick.time and end - start < _SHORT_NS)
    _remove_events([*walk.sites, walk.parameters.pool], walk.recording.event_cost_ns)


def _remove_events(sites: Iterable[Site], event_cost_ns: int) -> None:
    for site in sites:
        for cell in site.cells.values():
            # An operator's own event is recorded before it starts, and those of its children while it runs.
            if cell.op and (between := site.cells.get((cell.phase, "", cell.labels))) is not None:
                between.events += cell.calls
        for cell in site.cells.values():
            if cell.events or cell.own_ns:
                ns = max(cell.host_ns - cell.own_ns, 0)
                ns -= min(cell.events * event_cost_ns, int(_MOST_REMOVED * ns))
                cell.host_ns, cell.own_ns = ns, cell.host_ns - ns
