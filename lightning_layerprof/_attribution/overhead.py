"""Takes the profiler's own time out of the host's."""

from __future__ import annotations

from collections.abc import Iterable

from .sites import Site

_MOST_REMOVED = 0.8  # The cost of an event is an estimate, and must not make real work vanish.


def remove_overhead(sites: Iterable[Site], event_cost_ns: int) -> None:
    """Subtracts the profiler's time from each cell's `host_ns`, and leaves the amount in its `own_ns`."""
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
