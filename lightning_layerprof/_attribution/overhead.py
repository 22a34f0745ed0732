"""Takes the profiler's own time out of the host's."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter

from .sites import Site
from .walk import Walk

_MOST_REMOVED = 0.8  # The costs of events and calls are estimates, and must not make real work vanish.
# These two are multiples of the wrapper's time in warm caches.
_MOST_LOST = 2  # The most that one call is taken to be slowed by.
_SMALL_LAYER = 12  # Layers that take longer than this on average empty the caches by themselves.
_SHORT_NS = 10**6  # An operator that is longer most likely went on working while we looked at the step's line.


def remove_overhead(walk: Walk) -> None:
    """Subtracts the profiler's time from each cell's `host_ns`, and leaves the amount in its `own_ns`."""
    for tick in walk.recording.ticks:
        for start, end, cell in walk.moves[(at := bisect_left(walk.moves, tick.time, key=itemgetter(1))) : at + 1]:
            cell.own_ns += min(tick.held_ns, end - tick.time) * (start <= tick.time and end - start < _SHORT_NS)
    _estimate_slowdown(walk)
    _remove_events([*walk.sites, walk.parameters.pool], walk.recording.costs.event_ns)


def _estimate_slowdown(walk: Walk) -> None:
    """Adds to each cell's `estimated_ns` how much our wrapper has slowed it.

    The wrapper and small layers push each other's code out of the processor's caches. We can measure how much that
    slows the wrapper, and a layer is slowed by about as much.
    """
    _, timed_ns, untimed_ns = walk.recording.costs
    calls = [
        (call, [cell for cell in call.site.cells.values() if cell.phase == call.phase]) for call in walk.wrapped_calls
    ]
    layers_ns = sum(cell.host_ns for _, cells in calls for cell in cells)
    if not timed_ns or not layers_ns:
        return
    # Large layers empty the caches anyway, so among them a layer loses little to us.
    our_share = min(1, _SMALL_LAYER * timed_ns * len(calls) / layers_ns)
    for call, cells in calls:
        lost_ns = min(max(call.wrapper_ns - timed_ns, 0), _MOST_LOST * timed_ns)
        call.caller.estimated_ns += untimed_ns * (timed_ns + lost_ns) // timed_ns
        weights = [min(cell.host_ns, call.wrapper_ns) for cell in cells]  # Only the start of each is slowed.
        for cell, weight in zip(cells, weights, strict=True):
            cell.estimated_ns += round(our_share * lost_ns * weight / (sum(weights) or 1))


def _remove_events(sites: Iterable[Site], event_cost_ns: int) -> None:
    for site in sites:
        for cell in site.cells.values():
            # An operator's own event is recorded before it starts, and those of its children while it runs.
            if cell.op and (between := site.cells.get((cell.phase, "", cell.labels))) is not None:
                between.events += cell.calls
        for cell in site.cells.values():
            if cell.events or cell.own_ns or cell.estimated_ns:
                ns = max(cell.host_ns - cell.own_ns, 0)
                ns -= min(cell.events * event_cost_ns + cell.estimated_ns, int(_MOST_REMOVED * ns))
                cell.host_ns, cell.own_ns = ns, cell.host_ns - ns
